#include "cpu.h"

#include <string.h>

#include "system.h"

#if defined(__x86_64__)

#include <cpuid.h>

enum { EAX, EBX, ECX, EDX };
// The registers that the system must save, as bits of XCR0.
enum { YMM = 0x06, ZMM = 0xE6, TILES = 0x60000 };

typedef struct {
  char name[16];
  uint32_t leaf;
  uint8_t subleaf, word, bit;
  uint32_t registers;
} feature_bit;

static const feature_bit features[] = {
    {"pni", 1, 0, ECX, 0, 0},
    {"ssse3", 1, 0, ECX, 9, 0},
    {"fma", 1, 0, ECX, 12, YMM},
    {"cx16", 1, 0, ECX, 13, 0},
    {"sse4_1", 1, 0, ECX, 19, 0},
    {"sse4_2", 1, 0, ECX, 20, 0},
    {"movbe", 1, 0, ECX, 22, 0},
    {"popcnt", 1, 0, ECX, 23, 0},
    {"avx", 1, 0, ECX, 28, YMM},
    {"f16c", 1, 0, ECX, 29, YMM},
    {"sse2", 1, 0, EDX, 26, 0},
    {"bmi1", 7, 0, EBX, 3, 0},
    {"avx2", 7, 0, EBX, 5, YMM},
    {"bmi2", 7, 0, EBX, 8, 0},
    {"avx512f", 7, 0, EBX, 16, ZMM},
    {"avx512dq", 7, 0, EBX, 17, ZMM},
    {"avx512cd", 7, 0, EBX, 28, ZMM},
    {"avx512bw", 7, 0, EBX, 30, ZMM},
    {"avx512vl", 7, 0, EBX, 31, ZMM},
    {"avx512vbmi", 7, 0, ECX, 1, ZMM},
    {"avx512_vnni", 7, 0, ECX, 11, ZMM},
    {"avx512_fp16", 7, 0, EDX, 23, ZMM},
    {"amx_bf16", 7, 0, EDX, 22, TILES},
    {"amx_tile", 7, 0, EDX, 24, TILES},
    {"amx_int8", 7, 0, EDX, 25, TILES},
    {"avx_vnni", 7, 1, EAX, 4, YMM},
    {"avx512_bf16", 7, 1, EAX, 5, ZMM},
    {"abm", 0x80000001, 0, ECX, 5, 0},
};

static bool cpuid_bit(uint32_t leaf, uint32_t subleaf, int word, int bit) {
  unsigned words[4];
  return __get_cpuid_count(leaf, subleaf, &words[EAX], &words[EBX], &words[ECX], &words[EDX]) &&
         (words[word] >> bit & 1);
}

static uint32_t saved_registers(void) {
  enum { OSXSAVE = 27 };
  if (!cpuid_bit(1, 0, ECX, OSXSAVE)) return 0;
  uint32_t low, high;
  __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
#ifdef __APPLE__
  // XCR0 has the bits for AVX-512 only once this thread has used it.
  low = system_saves_avx512() ? low | ZMM : low & YMM;
#endif
  return low;
}

static bool is_present(const feature_bit *feature) {
  return cpuid_bit(feature->leaf, feature->subleaf, feature->word, feature->bit) &&
         (saved_registers() & feature->registers) == feature->registers;
}

static bool is_allowed(const feature_bit *feature) {
  return feature->registers != TILES || system_allow_amx();
}

const char *cpu_architecture(void) { return "x86_64"; }

// `names` are separated by zero bytes, and end with two.
static bool has_all(const char *names) {
  while (*names && cpu_has(names)) names += strlen(names) + 1;
  return !*names;
}

const char *cpu_best_target(void) {
  if (!has_all("avx\0avx2\0fma\0f16c\0bmi1\0bmi2\0movbe\0abm\0")) return "generic";
  if (!has_all("avx512f\0avx512bw\0avx512cd\0avx512dq\0avx512vl\0")) {
    return cpu_has("avx_vnni") ? "x86_64-v3+vnni" : "x86_64-v3";
  }
  if (!cpu_has("avx512_vnni")) return "x86_64-v4";
  bool has_amx = has_all("amx_tile\0amx_int8\0amx_bf16\0");
  if (!cpu_has("avx512_bf16")) return has_amx ? "x86_64-v4+vnni+amx" : "x86_64-v4+vnni";
  return has_amx ? "x86_64-v4+vnni+bf16+amx" : "x86_64-v4+vnni+bf16";
}

void cpu_restore_floats(uint64_t control) { __builtin_ia32_ldmxcsr((uint32_t)control); }

uint64_t cpu_set_floats(bool flush_denormals) {
  enum { NO_TRAPS = 0x1F80, FLUSH_TO_ZERO = 0x8000, DENORMALS_ARE_ZERO = 0x40 };
  uint64_t previous = __builtin_ia32_stmxcsr();
  cpu_restore_floats(NO_TRAPS | (flush_denormals ? FLUSH_TO_ZERO | DENORMALS_ARE_ZERO : 0));
  return previous;
}

void cpu_relax(void) { __builtin_ia32_pause(); }

#elif defined(__aarch64__)

typedef struct {
  char name[16];
  uint8_t word, bit;
  const char *on_macos;  // a sysctl, or NULL if every Mac has it: macOS 11 has no name for some
} feature_bit;

static const feature_bit features[] = {
    {"fp", 0, 0, NULL},
    {"asimd", 0, 1, NULL},
    {"fphp", 0, 9, NULL},
    {"asimdhp", 0, 10, NULL},
    {"asimddp", 0, 20, NULL},
    {"sve", 0, 22, "hw.optional.arm.FEAT_SVE"},
    {"asimdfhm", 0, 23, NULL},
    {"sve2", 1, 1, "hw.optional.arm.FEAT_SVE2"},
    {"i8mm", 1, 13, "hw.optional.arm.FEAT_I8MM"},
    {"bf16", 1, 14, "hw.optional.arm.FEAT_BF16"},
};

static bool is_present(const feature_bit *feature) {
#ifdef __APPLE__
  return !feature->on_macos || system_has_cpu_option(feature->on_macos);
#else
  return system_hardware_capabilities(feature->word) >> feature->bit & 1;
#endif
}

static bool is_allowed(const feature_bit *feature) { return (void)feature, true; }

const char *cpu_architecture(void) { return "aarch64"; }

const char *cpu_best_target(void) {
  if (!cpu_has("asimddp")) return "aarch64";
  if (!cpu_has("asimdfhm")) return "aarch64+dotprod";
  if (!cpu_has("i8mm")) return "aarch64+dotprod+fp16fml";
  return cpu_has("bf16") ? "aarch64+dotprod+fp16fml+i8mm+bf16" : "aarch64+dotprod+fp16fml+i8mm";
}

void cpu_restore_floats(uint64_t control) { __asm__ volatile("msr fpcr, %0" : : "r"(control)); }

uint64_t cpu_set_floats(bool flush_denormals) {
  enum { FLUSH_TO_ZERO = 1 << 24 };
  uint64_t previous;
  __asm__ volatile("mrs %0, fpcr" : "=r"(previous));
  cpu_restore_floats(flush_denormals ? FLUSH_TO_ZERO : 0);
  return previous;
}

// `yield` does nothing on most cores, where `isb` waits about as long as x86's `pause`.
void cpu_relax(void) { __asm__ volatile("isb"); }

#else
#error "The castiron runtime supports only x86-64 and aarch64."
#endif

static const feature_bit *find_present(const char *name) {
  for (size_t i = 0; i < sizeof features / sizeof *features; i++) {
    if (strcmp(features[i].name, name) == 0 && is_present(&features[i])) return &features[i];
  }
  return NULL;
}

bool cpu_has(const char *feature) {
  const feature_bit *found = find_present(feature);
  return found && is_allowed(found);
}

bool cpu_is_withheld(const char *feature) {
  const feature_bit *found = find_present(feature);
  return found && !is_allowed(found);
}
