// A CPU with AMX and a Linux that guards it, for a runner that is built with pretended.h.
//
// A handler of SIGILL decodes the real instructions, and ends the process wherever Intel's manual
// has them fault. On a CPU that has AMX, they simply run.
//
// PRETEND may name what goes wrong: "no-cpu", "no-xcr0", "refusal", or "neighbour", which is code
// that left other tile shapes on each thread.
#define _GNU_SOURCE
#include <cpuid.h>
#include <errno.h>
#include <math.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

enum { TILES = 8, ROWS = 16, ROW_BYTES = 64 };
enum { NO_PREFIX, PREFIX_66, PREFIX_F3, PREFIX_F2 };

typedef struct {
  uint8_t palette, start_row, reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
} configuration;

typedef union {
  uint8_t bytes[ROW_BYTES];
  uint16_t halves[ROW_BYTES / 2];
  uint32_t words[ROW_BYTES / 4];
  float floats[ROW_BYTES / 4];
} row;

static _Thread_local configuration shapes;
static _Thread_local row tiles[TILES][ROWS];
static _Thread_local bool has_begun;
static bool is_permitted;
static _Atomic long requests, configurations, products;

// ---- The system

unsigned pretended_tile_state;

static bool pretends(const char *what) {
  return getenv("PRETEND") && strcmp(getenv("PRETEND"), what) == 0;
}

int pretended_cpuid(unsigned leaf, unsigned subleaf, unsigned *eax, unsigned *ebx, unsigned *ecx,
                    unsigned *edx) {
  const unsigned amx = bit_AMX_BF16 | bit_AMX_TILE | bit_AMX_INT8;
  if (!__get_cpuid_count(leaf, subleaf, eax, ebx, ecx, edx)) return 0;
  if (leaf == 7 && subleaf == 0) *edx = pretends("no-cpu") ? *edx & ~amx : *edx | amx;
  return 1;
}

long __real_syscall(long number, ...);

long __wrap_syscall(long number, ...) {
  va_list list;
  va_start(list, number);
  long a[6] = {0};
  for (int i = 0; i < (number == SYS_arch_prctl ? 2 : 6); i++) a[i] = va_arg(list, long);
  va_end(list);
  long result = __real_syscall(number, a[0], a[1], a[2], a[3], a[4], a[5]);
  if (number != SYS_arch_prctl || a[0] != 0x1023 || a[1] != 18) return result;
  requests++;
  is_permitted = !pretends("refusal");
  errno = ENOSPC;
  return is_permitted ? 0 : -1;
}

// ---- The instructions

static void require(bool holds, const char *rule) {
  if (holds) return;
  fprintf(stderr, "AMX fault: %s\n", rule);
  _exit(70);
}

static void configure(const void *from) {
  memcpy(&shapes, from, sizeof shapes);
  memset(tiles, 0, sizeof tiles);
  configurations++;
  require(shapes.palette == 1 && shapes.start_row == 0, "palette 1, from the first row");
  for (int i = 0; i < 14; i++) require(!shapes.reserved[i], "reserved bytes are zero");
  for (int i = 0; i < 16; i++) {
    require(shapes.rows[i] <= (i < TILES ? ROWS : 0), "a tile has at most 16 rows");
    require(shapes.row_bytes[i] <= ROW_BYTES, "a row has at most 64 bytes");
    require(!shapes.rows[i] == !shapes.row_bytes[i], "a tile is empty both ways or neither");
  }
}

static row *tile(int number) {
  require(is_permitted, "the process has asked for the tiles");
  require(shapes.palette && number < TILES && shapes.rows[number], "the tile is configured");
  require(shapes.row_bytes[number] % 4 == 0, "a row is whole words");
  return tiles[number];
}

static float flushed(float x) { return fpclassify(x) == FP_SUBNORMAL ? copysignf(0, x) : x; }

static float widened(uint16_t half) {
  return flushed((row){.words = {(uint32_t)half << 16}}.floats[0]);
}

static void multiply(bool is_bytes, int sums, int left, int right) {
  row *c = tile(sums), *a = tile(left), *b = tile(right);
  require(sums != left && sums != right && left != right, "the three tiles differ");
  require(shapes.rows[sums] == shapes.rows[left] &&
              shapes.row_bytes[left] == 4 * shapes.rows[right] &&
              shapes.row_bytes[sums] == shapes.row_bytes[right],
          "the shapes agree");
  products++;
  for (int m = 0; m < shapes.rows[sums]; m++) {
    for (int n = 0; n < shapes.row_bytes[sums] / 4; n++) {
      float pair[2] = {0};
      for (int k = 0; k < shapes.rows[right]; k++) {
        for (int i = 0; i < 4 && is_bytes; i++) {
          c[m].words[n] += (uint32_t)(a[m].bytes[4 * k + i] * (int8_t)b[k].bytes[4 * n + i]);
        }
        for (int i = 0; i < 2 && !is_bytes; i++) {
          float x = widened(a[m].halves[2 * k + i]), y = widened(b[k].halves[2 * n + i]);
          pair[i] = flushed(fmaf(x, y, pair[i]));
        }
      }
      if (!is_bytes) c[m].floats[n] = flushed(c[m].floats[n] + flushed(pair[0] + pair[1]));
    }
  }
}

static void move(bool is_store, int number, char *memory, int64_t stride) {
  row *rows = tile(number);
  if (!is_store) memset(rows, 0, sizeof tiles[0]);
  for (int m = 0; m < shapes.rows[number]; m++, memory += stride) {
    void *own = rows + m;
    memcpy(is_store ? memory : own, is_store ? own : memory, shapes.row_bytes[number]);
  }
}

// ---- Decoding

typedef struct {
  int prefix, opcode, reg, rm, vvvv, length;
  bool has_memory, has_sib;
  int64_t base, index;  // the first with the displacement, and the second scaled
} instruction;

static instruction decode(const greg_t *registers) {
  static const int order[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP,
                              REG_RSI, REG_RDI, REG_R8,  REG_R9,  REG_R10, REG_R11,
                              REG_R12, REG_R13, REG_R14, REG_R15};
  const uint8_t *code = (const uint8_t *)registers[REG_RIP];
  require(code[0] == 0xc4 && (code[1] & 31) == 2 && !(code[2] & 0x84), "VEX.128.0F38.W0");
  int r = ~code[1] >> 4 & 8, x = ~code[1] >> 3 & 8, b = ~code[1] >> 2 & 8;
  int mode = code[4] >> 6, low = code[4] & 7;
  instruction i = {.prefix = code[2] & 3,
                   .opcode = code[3],
                   .reg = r | (code[4] >> 3 & 7),
                   .rm = b | low,
                   .vvvv = ~code[2] >> 3 & 15,
                   .has_memory = mode != 3,
                   .has_sib = mode != 3 && low == 4,
                   .length = 5};
  if (!i.has_memory) return i;
  if (i.has_sib) {
    int sib = code[i.length++], index = x | (sib >> 3 & 7);
    i.index = index == 4 ? 0 : registers[order[index]] * (1 << (sib >> 6));
    low = sib & 7;
  }
  bool has_base = mode != 0 || low != 5;
  int32_t displacement = mode == 1 ? (int8_t)code[i.length++] : 0;
  if (mode == 2 || !has_base) memcpy(&displacement, code + i.length, 4), i.length += 4;
  int64_t start = has_base ? registers[order[b | low]] : i.has_sib ? 0 : (int64_t)code + i.length;
  i.base = start + displacement;
  return i;
}

static void emulate(int signal, siginfo_t *information, void *context) {
  (void)signal, (void)information;
  if (!has_begun && pretends("neighbour")) {
    shapes = (configuration){.palette = 1,
                             .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64},
                             .rows = {16, 16, 16, 16, 16, 16, 16, 8}};
  }
  has_begun = true;
  greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
  instruction i = decode(registers);
  bool is_shapes = i.opcode == 0x49 && i.has_memory && !i.reg && !i.vvvv;
  bool is_bytes = i.opcode == 0x5e && i.prefix == PREFIX_66;
  if (is_shapes && i.prefix == NO_PREFIX) {
    configure((void *)(i.base + i.index));
  } else if (is_shapes && i.prefix == PREFIX_66) {
    memcpy((void *)(i.base + i.index), &shapes, sizeof shapes);
  } else if (i.opcode == 0x49 && i.prefix == PREFIX_F2 && !i.has_memory && !i.rm && !i.vvvv) {
    memset(tile(i.reg), 0, sizeof tiles[0]);
  } else if (i.opcode == 0x4b && i.prefix != NO_PREFIX && i.has_sib && !i.vvvv) {
    move(i.prefix == PREFIX_F3, i.reg, (char *)i.base, i.index);
  } else {
    bool is_bfloats = i.opcode == 0x5c && i.prefix == PREFIX_F3;
    require((is_bytes || is_bfloats) && !i.has_memory, "a known instruction");
    multiply(is_bytes, i.reg, i.rm, i.vvvv);
  }
  registers[REG_RIP] += i.length;
}

__attribute__((constructor)) static void start(void) {
  pretended_tile_state = pretends("no-xcr0") ? 0 : 3 << 17;
  sigaction(SIGILL, &(struct sigaction){.sa_sigaction = emulate, .sa_flags = SA_SIGINFO}, NULL);
}

__attribute__((destructor)) static void report(void) {
  printf("\n%ld requests, %ld configurations, %ld products\n", requests, configurations, products);
}
