// Runs all blocks of a launch, on as many cores as are worth starting, and catches their faults.
// No thread outlives a launch, so the process may fork.
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <time.h>

#include "driver.h"

enum { MOST_CORES = 64 };

static const double SECONDS_WORTH_A_THREAD = 2e-4;
static const int SIGNALS[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP};
enum { SIGNAL_COUNT = sizeof SIGNALS / sizeof *SIGNALS };

static const struct {
  cuda_result result;
  const char *text;
} FAULTS[] = {
    [EMULATED_MISALIGNED] = {MISALIGNED_ADDRESS, "misaligned address"},
    [EMULATED_NOT_SHARED] = {ILLEGAL_ADDRESS, "an access outside the launch's shared memory"},
    [EMULATED_NOT_GLOBAL] = {INVALID_ADDRESS_SPACE, "shared memory where global is needed"},
    [EMULATED_BAD_OPERAND] = {ILLEGAL_INSTRUCTION, "an operand out of range"},
    [EMULATED_DIVERGENT_WARP] = {LAUNCH_FAILED, "the lanes of a warp diverge"},
    [EMULATED_DIVERGENT_BLOCK] = {LAUNCH_FAILED, "the warps of a block diverge"},
    [EMULATED_ILLEGAL_ADDRESS] = {ILLEGAL_ADDRESS, "an illegal memory access was encountered"},
    [EMULATED_ILLEGAL_INSTRUCTION] = {ILLEGAL_INSTRUCTION, "a trap, or a division by zero"},
};

static core *cores[MOST_CORES];
static struct sigaction previous_actions[SIGNAL_COUNT];

// The driver's lock lets only one run at a time.
static struct {
  const launch *launch;
  uint64_t seed;
  _Atomic uint32_t taken;
  const kernel_fault *_Atomic fault;
} grid;

double seconds_now(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

// It runs on the stack that faulted, which tells whether that was a kernel's.
static void handle_signal(int number, siginfo_t *info, void *context) {
  for (int i = 0; i < MOST_CORES && cores[i]; i++) {
    if ((void *)cores[i] != this_block() || info->si_code <= 0) continue;
    abandon_block(number == SIGSEGV || number == SIGBUS, info->si_addr);
  }
  for (int i = 0; i < SIGNAL_COUNT; i++) {
    if (SIGNALS[i] == number) sigaction(number, &previous_actions[i], NULL);
  }
  // A fault happens again by itself.
  if (info->si_code <= 0 || number == SIGTRAP) raise(number);
}

// A fault in a thread that blocks its signal would end the process.
static void catch_signals(bool caught) {
  static sigset_t previous_mask;
  sigset_t faults;
  sigemptyset(&faults);
  for (int i = 0; i < SIGNAL_COUNT; i++) sigaddset(&faults, SIGNALS[i]);
  if (caught) pthread_sigmask(SIG_UNBLOCK, &faults, &previous_mask);
  if (!caught) pthread_sigmask(SIG_SETMASK, &previous_mask, NULL);
  struct sigaction ours = {.sa_sigaction = handle_signal, .sa_flags = SA_SIGINFO | SA_NODEFER};
  for (int i = 0; i < SIGNAL_COUNT; i++) {
    sigaction(SIGNALS[i], caught ? &ours : &previous_actions[i],
              caught ? &previous_actions[i] : NULL);
  }
}

// The caller may have chosen to flush denormals. Returns the old mode.
#ifdef __x86_64__
enum { IEEE_MODE = 0x1f80 };
static uint64_t exchange_float_mode(uint64_t mode) {
  uint64_t old = __builtin_ia32_stmxcsr();
  __builtin_ia32_ldmxcsr((uint32_t)mode);
  return old;
}
#else
enum { IEEE_MODE = 0 };
static uint64_t exchange_float_mode(uint64_t mode) {
  uint64_t old = __builtin_arm_rsr64("fpcr");
  __builtin_arm_wsr64("fpcr", mode);
  return old;
}
#endif

// False when there is no more to do.
static bool run_next_block(core *core) {
  uint32_t taken = grid.taken++, blocks = grid.launch->blocks;
  if (taken >= blocks || grid.fault) return false;
  uint32_t index = grid.seed % 2 ? taken : blocks - 1 - taken;
  const kernel_fault *fault = run_block(core, index, scramble(grid.seed));
  if (fault) grid.fault = fault;
  return !fault;
}

static void *help(void *core) {
  begin_launch(core, grid.launch, grid.seed);
  while (run_next_block(core)) {
  }
  return NULL;
}

// Returns how many it started.
static int start_helpers(pthread_t helpers[], double seconds_so_far) {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed)) return 0;
  uint32_t left = grid.launch->blocks - grid.taken;
  double worth = seconds_so_far / grid.taken * left / SECONDS_WORTH_A_THREAD;
  int64_t wanted = min(min(CPU_COUNT(&allowed), MOST_CORES), min(left, (int64_t)worth)) - 1;
  int count = 0;
  for (; count < wanted; count++) {
    core **core = &cores[count + 1];
    if (!*core) *core = new_core();
    if (!*core || pthread_create(&helpers[count], NULL, help, *core)) break;
  }
  return count;
}

static void run_blocks(void) {
  pthread_t helpers[MOST_CORES];
  int count = -1;
  double start = seconds_now();
  begin_launch(cores[0], grid.launch, grid.seed);
  while (run_next_block(cores[0])) {
    if (count >= 0) continue;
    double so_far = seconds_now() - start;
    if (so_far > SECONDS_WORTH_A_THREAD / 2) count = start_helpers(helpers, so_far);
  }
  for (int i = 0; i < count; i++) pthread_join(helpers[i], NULL);
}

static void report(const kernel_fault *fault) {
  char text[512];
  snprintf(text, sizeof text, "%s: kernel %s, block %d, thread %d%s%s%s%s",
           FAULTS[fault->kind].text, grid.launch->name, fault->block, fault->thread,
           fault->site ? ", " : "", fault->site ?: "",
           fault->other_site ? ", while others reached " : "", fault->other_site ?: "");
  set_fault(FAULTS[fault->kind].result, text);
}

void run_launch(const launch *launch) {
  if (!cores[0]) cores[0] = new_core();
  if (!cores[0]) return set_fault(LAUNCH_FAILED, "no memory for the emulator's stacks");
  grid.launch = launch, grid.seed = next_seed(), grid.taken = 0, grid.fault = NULL;
  uint64_t mode = exchange_float_mode(IEEE_MODE);
  catch_signals(true);
  allow_device_access(true);
  run_blocks();
  allow_device_access(false);
  catch_signals(false);
  exchange_float_mode(mode);
  if (grid.fault) report(grid.fault);
}
