#include "core.h"

#include <string.h>
#include <sys/mman.h>

#include "warp.h"

enum {
  MOST_WARPS = MOST_THREADS / EMULATED_LANES,
  GUARD_BYTES = 1 << 20,
  SHARED_ROOM = 128 << 10,
  CANARY_BYTES = 256,
  // Twins are compiled with a limit on their frames. The odd part spreads stacks over cache sets.
  STACK_BYTES = (108 << 10) + 5 * 64,
};

struct core {
  emulated_block block;  // first, where `this_block` finds it
  const launch *launch;
  fibre scheduler;
  emulated_collective stopped_at;
  bool has_failed;
  kernel_fault fault;
  emulated_thread threads[MOST_THREADS];
  // A launch's shared memory ends where the room does.
  __attribute__((aligned(1 << 16))) char low_guard[GUARD_BYTES];
  char shared_room[SHARED_ROOM], high_guard[GUARD_BYTES];
  char stacks[MOST_THREADS][STACK_BYTES];
};
_Static_assert(sizeof(core) <= EMULATED_REGION, "every stack must be in its block's region");
_Static_assert(MOST_SHARED_BYTES + CANARY_BYTES <= SHARED_ROOM, "shared memory must fit");

static const kernel_fault *record_fault(core *core, emulated_fault kind, const char *site) {
  core->has_failed = true;
  core->fault.kind = kind, core->fault.site = site;
  core->fault.block = core->block.index, core->fault.thread = core->block.current->index;
  return &core->fault;
}

__attribute__((noreturn, noinline)) static void fail(emulated_fault kind, const char *site) {
  core *self = (core *)this_block();
  record_fault(self, kind, site);
  switch_fibre(&self->block.current->fibre, &self->scheduler);
  __builtin_trap();
}

void abandon_block(bool is_of_memory, const void *address) {
  const core *self = (core *)this_block();
  if (!is_of_memory) fail(EMULATED_ILLEGAL_INSTRUCTION, NULL);
  bool is_near_shared = (uintptr_t)address - (uintptr_t)self->low_guard <
                        (uintptr_t)self->stacks - (uintptr_t)self->low_guard;
  fail(is_near_shared ? EMULATED_NOT_SHARED : EMULATED_ILLEGAL_ADDRESS, NULL);
}

static void start_fibre(core *core, emulated_thread *thread) {
  thread->fibre = new_fibre(core->stacks[thread->index] + STACK_BYTES, core->launch->kernel->body);
}

// The first lane has reached the warp's first collective, so the others must catch up.
static void start_other_lanes(core *core) {
  emulated_block *block = &core->block;
  emulated_thread *self = block->current;
  if (self != block->first) {
    core->fault.other_site = "the kernel's end";
    fail(EMULATED_DIVERGENT_WARP, block->sites[self->lane]);
  }
  for (emulated_thread *lane = self->next; lane != self; lane = lane->next) start_fibre(core, lane);
  block->has_fibres = true;
  block->missing = EMULATED_LANES - 1;
  block->current = self->next;
  switch_fibre(&self->fibre, &self->next->fibre);
}

static void check_converged(core *core) {
  const char *const *sites = core->block.sites, *site = sites[core->block.current->lane];
  uintptr_t differences = 0;
  for (int lane = 0; lane < EMULATED_LANES; lane++) {
    differences |= (uintptr_t)sites[lane] ^ (uintptr_t)site;
  }
  if (!differences) return;
  while (*sites == site) sites++;
  core->fault.other_site = *sites;
  fail(EMULATED_DIVERGENT_WARP, site);
}

static void complete(emulated_block *block, emulated_collective collective) {
  core *self = (core *)block;
  if (block->has_fibres) {
    check_converged(self);
  } else if (collective != EMULATED_END) {
    return start_other_lanes(self);
  }
  block->missing = EMULATED_LANES;
  if (collective != EMULATED_END && collective != EMULATED_BARRIER) {
    return compute_collective(block, collective);
  }
  self->stopped_at = collective;
  switch_fibre(&block->current->fibre, &self->scheduler);
}

core *new_core(void) {
  size_t room = 2 * (size_t)EMULATED_REGION;
  char *mapped = mmap(NULL, room, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapped == MAP_FAILED) return NULL;
  core *made = (core *)(mapped + -(uintptr_t)mapped % EMULATED_REGION);
  madvise(mapped, room, MADV_NOHUGEPAGE);  // little of each stack is ever touched
  if (mprotect(made, sizeof *made, PROT_READ | PROT_WRITE) ||
      mprotect(made->low_guard, GUARD_BYTES, PROT_NONE) ||
      mprotect(made->high_guard, GUARD_BYTES, PROT_NONE)) {
    munmap(mapped, room);
    return NULL;
  }
  made->block.complete = complete;
  made->block.fault = fail;
  return made;
}

void begin_launch(core *core, const launch *launch, uint64_t seed) {
  core->launch = launch;
  core->has_failed = false;
  core->fault = (kernel_fault){0};
  core->block.arguments = launch->arguments;
  core->block.shared_bytes = launch->shared_bytes;
  core->block.shared = core->shared_room + SHARED_ROOM - ceil_div(launch->shared_bytes, 16) * 16;
  int step = scramble(seed) % 2 ? 1 : EMULATED_LANES - 1;
  for (int index = 0; index < (int)launch->threads; index++) {
    emulated_thread *thread = &core->threads[index];
    thread->index = index, thread->lane = index % EMULATED_LANES;
    thread->next = thread - thread->lane + (thread->lane + step) % EMULATED_LANES;
    thread->landed = thread->started;
  }
}

// Runs a warp to its next barrier or its end, from `*lane`, and leaves there the lane that stopped.
// Returns the barrier's site, or NULL for the end.
static const char *run_warp(core *core, emulated_thread **lane, bool is_new) {
  emulated_block *block = &core->block;
  block->current = block->first = *lane;
  block->has_fibres = !is_new;
  block->missing = is_new ? 1 : EMULATED_LANES;
  if (is_new) start_fibre(core, *lane);
  switch_fibre(&core->scheduler, &(*lane)->fibre);
  *lane = block->current;
  return core->stopped_at == EMULATED_BARRIER ? block->sites[0] : NULL;
}

static bool is_poison(const char *from, const char *to) {
  unsigned char all = EMULATED_POISON_BYTE;
  for (; from < to; from++) all &= (unsigned char)*from;
  return all == EMULATED_POISON_BYTE;
}

const kernel_fault *run_block(core *core, uint32_t index, uint64_t seed) {
  emulated_block *block = &core->block;
  char *canary = block->shared - CANARY_BYTES, *end = core->shared_room + SHARED_ROOM;
  memset(canary, EMULATED_POISON_BYTE, (size_t)(end - canary));
  block->index = (int)index;

  uint32_t warps = core->launch->threads / EMULATED_LANES;
  uint64_t random = scramble(seed + index);
  emulated_thread *lanes[MOST_WARPS];
  for (uint32_t warp = 0; warp < warps; warp++) {
    lanes[warp] = &core->threads[warp * EMULATED_LANES + random % EMULATED_LANES];
  }
  const char *barrier = NULL;
  do {
    bool is_new = !barrier;
    random = scramble(random);
    uint32_t warp = (uint32_t)(random >> 40) % warps, step = random % 2 ? 1 : warps - 1;
    for (uint32_t turn = 0; turn < warps; turn++, warp = (warp + step) % warps) {
      const char *site = run_warp(core, &lanes[warp], is_new);
      if (core->has_failed) return &core->fault;
      if (turn && site != barrier) {
        core->fault.other_site = barrier ?: "the kernel's end";
        return record_fault(core, EMULATED_DIVERGENT_BLOCK, site ?: "the kernel's end");
      }
      barrier = site;
    }
  } while (barrier);

  if (is_poison(canary, block->shared) && is_poison(block->shared + block->shared_bytes, end)) {
    return NULL;
  }
  return record_fault(core, EMULATED_NOT_SHARED, NULL);
}
