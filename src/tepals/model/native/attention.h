// Causal attention over a paged cache.
//
// The lanes hold queries: the heads that share a key head, token after token. Keys and values are read a page at a
// time, and the softmax is online (corrected whenever its maximum grows), so memory does not grow with the context.
#pragma once
#include <math.h>
#include "vectors.h"

#define PAGE 16
#define MAX_HEAD_SIZE 256
#define SUMS 8  // accumulators in use at once, which hides the latency of each addition

typedef struct {
    long heads, key_heads, size;  // the size is a multiple of SUMS
    float scale;
    float *keys, *values;  // [slots, key heads, size]
} Heads;

typedef struct {
    long first, length, position;  // its tokens in the pass, and where they go in its session
    long table;                    // where its pages begin in the list of all rows' pages
} Row;

typedef struct {
    long tokens, row_count;
    const Row *rows;
    const long *pages;  // all rows' page tables, end to end
    const long *slots;  // by token: where its key and value go
    uint8_t *attended;  // by slot: 0 for padding
} PageTables;

// One row's attention in one block.
typedef struct {
    const Heads *heads;
    const Row *row;
    const long *pages;
    const uint8_t *attended;  // by slot: 0 for padding
    const float *queries;     // [tokens, stride]. Each token's begin with [heads, size]
    long stride;
    float *mixed;             // [tokens, heads, size]
} Attention;

// Attends for `vectors * LANES` of one key head's queries, from the `first` on.
INLINE void attend_tile(const Attention *work, long key_head, long first, int vectors) {
    const Heads *heads = work->heads;
    const long size = heads->size, sharing = heads->heads / heads->key_heads, stride = heads->key_heads * size;
    const long count = MIN(vectors * LANES, work->row->length * sharing - first), together = SUMS / vectors;
    Floats queries[MAX_HEAD_SIZE][2], mixed[MAX_HEAD_SIZE][2], scores[PAGE][2], most[2], total[2];
    Ints positions[2];

    for (long lane = 0; lane < vectors * LANES; lane++) {
        const long nth = first + MIN(lane, count - 1), token = work->row->first + nth / sharing;
        const long head = key_head * sharing + nth % sharing;
        const float *query = work->queries + token * work->stride + head * size;
        for (long d = 0; d < size; d++) ((float *)queries[d])[lane] = query[d];
        ((int32_t *)positions)[lane] = work->row->position + nth / sharing;
    }
    memset(mixed, 0, size * sizeof mixed[0]);
    for (int v = 0; v < vectors; v++) most[v] = splat(-3e38f), total[v] = splat(0);

    const long context = work->row->position + (first + count - 1) / sharing + 1;
    for (long start = 0; start < context; start += PAGE) {
        const long slot = work->pages[start / PAGE] * PAGE, filled = MIN(PAGE, context - start);
        const float *keys = heads->keys + slot * stride + key_head * size;
        const float *values = heads->values + slot * stride + key_head * size;
        for (long j = 0; j < filled; j++)
            for (long d = 0; d < size; d += 16) __builtin_prefetch(values + j * stride + d);

        for (long j = 0; j < filled; j += together) {  // a slot past the last may hold anything, and is ignored below
            Floats sums[SUMS][2] = {0};
            for (long d = 0; d < size; d++)
                UNROLLED for (int i = 0; i < together; i++)
                    UNROLLED for (int v = 0; v < vectors; v++) sums[i][v] += keys[(j + i) * stride + d] * queries[d][v];
            UNROLLED for (int i = 0; i < together; i++)
                UNROLLED for (int v = 0; v < vectors; v++) scores[j + i][v] = sums[i][v] * heads->scale;
        }
        if (start + PAGE < context)
            for (long j = 0, next = work->pages[start / PAGE + 1] * PAGE; j < PAGE; j++)
                for (long d = 0; d < size; d += 16)
                    __builtin_prefetch(heads->keys + (next + j) * stride + key_head * size + d);

        Floats shrink[2];
        UNROLLED for (int v = 0; v < vectors; v++) {
            const Floats before = most[v];
            for (long j = 0; j < filled; j++) {
                const int32_t position = work->attended[slot + j] ? start + j : INT32_MAX;
                scores[j][v] = choose(positions[v] >= position, scores[j][v], splat(-INFINITY));
                most[v] = choose(scores[j][v] > most[v], scores[j][v], most[v]);
            }
            total[v] *= shrink[v] = exponential(before - most[v]);
            for (long j = 0; j < filled; j++) total[v] += scores[j][v] = exponential(scores[j][v] - most[v]);
        }

        for (long d = 0; d < size; d += together) {
            Floats sums[SUMS][2];
            UNROLLED for (int i = 0; i < together; i++)
                UNROLLED for (int v = 0; v < vectors; v++) sums[i][v] = mixed[d + i][v] * shrink[v];
            for (long j = 0; j < filled; j++)
                UNROLLED for (int i = 0; i < together; i++)
                    UNROLLED for (int v = 0; v < vectors; v++) sums[i][v] += values[j * stride + d + i] * scores[j][v];
            UNROLLED for (int i = 0; i < together; i++)
                UNROLLED for (int v = 0; v < vectors; v++) mixed[d + i][v] = sums[i][v];
        }
    }

    for (long lane = 0; lane < count; lane++) {
        const long nth = first + lane, token = work->row->first + nth / sharing;
        float *out = work->mixed + (token * heads->heads + key_head * sharing + nth % sharing) * size;
        const float sum = ((float *)total)[lane], share = sum == 0 ? 0 : 1 / sum;  // padding may see nothing
        for (long d = 0; d < size; d++) out[d] = ((float *)mixed[d])[lane] * share;
    }
}

// The threads of the caller's team share the work, and do not wait for each other at the end.
static void attend_row(const Attention *work) {
    const long key_heads = work->heads->key_heads, queries = work->row->length * work->heads->heads / key_heads;
#pragma omp for schedule(dynamic) nowait
    for (long job = 0; job < key_heads * ((queries + 2 * LANES - 1) / (2 * LANES)); job++) {
        const long first = job / key_heads * 2 * LANES;
        if (queries - first > LANES) attend_tile(work, job % key_heads, first, 2);
        else attend_tile(work, job % key_heads, first, 1);
    }
}

// Attends for every row. The threads of the caller's team share the work.
static void attend(const Heads *heads, const PageTables *tables, const float *queries, long stride, float *mixed) {
    for (const Row *row = tables->rows; row < tables->rows + tables->row_count; row++)
        attend_row(&(Attention){heads, row, tables->pages + row->table, tables->attended, queries, stride, mixed});
#pragma omp barrier
}
