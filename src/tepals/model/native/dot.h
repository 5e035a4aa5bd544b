// Integer dot products: the only arithmetic that is written anew for each instruction set.
//
// `add_dot` multiplies the four unsigned bytes in each lane of `codes` by the four signed ones of `inputs`,
// and adds them to that lane's partial sum. `total` turns a partial sum into a 32-bit one, `times` over.
// Codes are at most 15, so that eight partial sums fit in 16 bits, unless BYTE_CODES says that they may fill a byte.
#pragma once
#include "vectors.h"

#if !defined(EMULATED) && (defined(__AVX512VNNI__) || (defined(__AVXVNNI__) && LANES == 8))
#define BYTE_CODES 1
INLINE Ints add_dot(Ints sum, Bits codes, Bits inputs) {
#if LANES == 16
    return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)codes, (__m512i)inputs);
#else
    return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)codes, (__m256i)inputs);
#endif
}
INLINE Ints total(Ints sum, int times) { return sum * times; }

#elif !defined(EMULATED) && (defined(__AVX512BW__) || (defined(__AVX2__) && LANES == 8))
#if LANES == 16
#define INTRINSIC(name) _mm512_##name
typedef __m512i Integers;
#else
#define INTRINSIC(name) _mm256_##name
typedef __m256i Integers;
#endif
INLINE Ints add_dot(Ints sum, Bits codes, Bits inputs) {
    sum = (Ints)INTRINSIC(add_epi16)((Integers)sum, INTRINSIC(maddubs_epi16)((Integers)codes, (Integers)inputs));
    __asm__("" : "+v"(sum));  // or the compiler adds in another order, and runs out of registers
    return sum;
}
INLINE Ints total(Ints sum, int times) {
    return (Ints)INTRINSIC(madd_epi16)((Integers)sum, INTRINSIC(set1_epi16)(times));
}

// Here whole bytes take fewer steps as 16-bit numbers than as nibbles. Each lane has two, and the sum is in 32 bits.
#define WIDE_CODES
INLINE Ints add_wide_dot(Ints sum, Bits codes, Bits inputs) {
    sum += (Ints)INTRINSIC(madd_epi16)((Integers)codes, (Integers)inputs);
    __asm__("" : "+v"(sum));
    return sum;
}
INLINE Bits even_bytes(Bits codes) { return codes & 0x00FF00FF; }
INLINE Bits odd_bytes(Bits codes) { return (Bits)INTRINSIC(srli_epi16)((Integers)codes, 8); }

#elif !defined(EMULATED) && defined(__ARM_FEATURE_DOTPROD)
INLINE Ints add_dot(Ints sum, Bits codes, Bits inputs) {
    return (Ints)vdotq_s32((int32x4_t)sum, (int8x16_t)codes, (int8x16_t)inputs);
}
INLINE Ints total(Ints sum, int times) { return sum * times; }

#else
#define BYTE_CODES 1
INLINE Ints add_dot(Ints sum, Bits codes, Bits inputs) {
    UNROLLED for (int bit = 0; bit < 32; bit += 8)
        sum += (Ints)(codes >> bit & 0xFF) * ((Ints)(inputs << (24 - bit)) >> 24);
    return sum;
}
INLINE Ints total(Ints sum, int times) { return sum * times; }
#endif

#ifndef BYTE_CODES
#define BYTE_CODES 0
#endif
