// LLVM can give AVX-512's vpternlog the wrong truth table, when it has a mask and an operand in
// memory. Under clang, a file that starts with this header and ends with RESTORE_AVX512 is built
// without AVX-512, whatever the flags say.
#ifndef CASTIRON_NO_AVX512_H
#define CASTIRON_NO_AVX512_H

#if defined(__clang__) && defined(__AVX512F__)
#undef __AVX512F__
#undef __AVX512BW__
#undef __AVX512DQ__
#undef __AVX512VNNI__
#undef __AVX512BF16__
#pragma clang attribute push(__attribute__((target("no-avx512f"))), apply_to = function)
#define RESTORE_AVX512 _Pragma("clang attribute pop")
#else
#define RESTORE_AVX512
#endif

#endif
