// Vectors as wide as this processor has, in the notation that gcc and clang share.
#pragma once
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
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

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

INLINE Floats splat(float value) { return value - (Floats){0}; }

// sum + a * b. Left to itself, gcc moves sums from register to register, and then runs out of them.
INLINE Floats multiply_add(Floats sum, Floats a, Floats b) {
#if defined(__FMA__)
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    return sum + a * b;
#endif
}

INLINE Floats choose(Ints where, Floats yes, Floats no) { return (Floats)((where & (Ints)yes) | (~where & (Ints)no)); }

// e^x = 2^n e^r, with r small enough for its series to reach float32's precision. Far below zero it is exactly 0.
INLINE Floats exponential(Floats x) {
    Ints vanishes = x < -87.0f;
    x = choose(vanishes, splat(0), choose(x > 88.0f, splat(88), x));
    const float rounder = 12582912.0f;  // adding 1.5 * 2^23 leaves the nearest integer in the low bits
    Floats shifted = x * 1.44269504f + rounder, n = shifted - rounder;
    Floats r = x - n * 0.693359375f + n * 2.12194440e-4f, series = splat(1);  // ln 2, in two parts
    UNROLLED for (int term = 7; term > 0; term--) series = 1.0f + series * (r * (1.0f / term));
    return choose(vanishes, splat(0), series * (Floats)(((Bits)shifted + 127) << 23));
}
