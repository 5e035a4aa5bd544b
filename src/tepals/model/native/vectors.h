// Vectors as wide as this processor has, in the notation that gcc and clang share.
#pragma once
#include <stdint.h>
#include <string.h>
#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#if defined(LANES)  // a test may ask for a width that this processor lacks. The compiler makes it of narrower ones
#define EMULATED
#elif defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
#define REGISTERS 32
#else
#define REGISTERS 16
#endif

// A function that is inlined with constant bounds has its loops unrolled, and its arrays in registers.
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define PARTS(whole, part) (((whole) + (part) - 1) / (part))
#define LINE 64  // bytes that a cache fetches at once

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

INLINE Floats splat(float value) { return value - (Floats){0}; }

// sum + a * b. Left to itself, gcc moves sums from register to register, and then runs out of them.
INLINE Floats multiply_add(Floats sum, Floats a, Floats b) {
#if defined(__FMA__) && !defined(EMULATED)
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    return sum + a * b;
#endif
}

INLINE Floats choose(Ints where, Floats yes, Floats no) { return (Floats)((where & (Ints)yes) | (~where & (Ints)no)); }

INLINE Floats larger(Floats a, Floats b) { return choose(a > b, a, b); }

INLINE Floats clamp(Floats x, float low, float high) {
    return choose(x < low, splat(low), choose(x > high, splat(high), x));
}

// A 32-bit word holds two numbers in bfloat16, which is the upper half of a float.
INLINE Floats low_half(Bits pairs) { return (Floats)(pairs << 16); }
INLINE Floats high_half(Bits pairs) { return (Floats)(pairs & 0xFFFF0000); }
INLINE Floats to_bfloat16(Floats x) { return high_half((Bits)x + 0x8000); }

INLINE Floats from_bfloat16(const uint16_t *numbers) {
#if defined(__AVX2__) && LANES == 8  // gcc 12 would widen it in two halves
    return low_half((Bits)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)numbers)));
#else
    typedef uint16_t Halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
    return low_half(__builtin_convertvector(*(const Halves *)numbers, Bits));
#endif
}

// Adding and then subtracting this rounds a float to a whole number. In between, that number is in its low bits.
#define ROUNDER 12582912.0f

// e^x = 2^n e^r, with r small enough for its series to reach float32's precision. Far below zero it is exactly 0.
INLINE Floats exponential(Floats x) {
    Ints vanishes = x < -87.0f;
    x = choose(vanishes, splat(0), choose(x > 88.0f, splat(88), x));
    Floats shifted = x * 1.44269504f + ROUNDER, n = shifted - ROUNDER;
    Floats r = x - n * 0.693359375f + n * 2.12194440e-4f, series = splat(1);  // ln 2, in two parts
    UNROLLED for (int term = 7; term > 0; term--) series = 1.0f + series * (r * (1.0f / term));
    return choose(vanishes, splat(0), series * (Floats)(((Bits)shifted + 127) << 23));
}
