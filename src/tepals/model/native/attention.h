// Causal attention over a paged KV cache, with GQA, sliding windows, soft caps and sinks.
//
// Within a page, each key head's keys lie together as [size, PAGE], and its values as strips of [PAGE, STRIP]. So both
// products are the same loop, in which a few queries share each load and a lone query still fills every lane. The
// queries of a tile are the heads that share a key head, token after token. The softmax is online (corrected whenever
// its maximum grows), over blocks at fixed positions. So memory does not grow with the context, and a token's result
// does not depend on how its text was cut.
#pragma once
#include <math.h>
#include "team.h"

#define PAGE 16
#define STRIP 16  // a head's size is rounded up to a multiple of this
#define ACROSS (16 / LANES)
#define MAX_HEAD_SIZE 256
#define QUERIES 6        // in a tile
#define BLOCK (8 * PAGE)  // of keys

typedef struct {
    long heads, key_heads, size;
    long window;           // how many tokens back a query sees. 0 is all
    long bytes;            // of a cached number: 4 for float32, or 2 for bfloat16
    float scale, softcap;  // a cap of 0 is none
    const float *sinks;    // by head. May be null
    char *keys, *values;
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
    const uint8_t *attended;
    const float *queries;  // [tokens, stride]. Each token's begin with [heads, size]
    long stride;
    float *mixed;  // [tokens, heads, size]
} Attention;

// A query's softmax so far.
typedef struct {
    float most, shrink;  // the largest score, and the factor by which its latest rise shrinks all earlier weights
    Floats total;        // of the weights, over the lanes
} Softmax;

// Where one key head's keys, or values, begin in a page, in bytes.
INLINE long place_of(const Heads *heads, long page, long key_head) {
    return (page * heads->key_heads + key_head) * PARTS(heads->size, STRIP) * STRIP * PAGE * heads->bytes;
}

INLINE void put(char *numbers, long at, float value, long bytes) {
    uint32_t bits;
    memcpy(&bits, &value, 4);
    if (bytes == 4) ((float *)numbers)[at] = value;
    else ((uint16_t *)numbers)[at] = value == value ? (bits + 0x8000) >> 16 : 0x7FC0;
}

// Writes one token's keys and values, which are each [key heads, size].
static void store(const Heads *heads, long slot, const float *keys, const float *values) {
    const long size = heads->size, bytes = heads->bytes, within = slot % PAGE;
    for (long head = 0; head < heads->key_heads; head++, keys += size, values += size) {
        char *to_keys = heads->keys + place_of(heads, slot / PAGE, head);
        char *to_values = heads->values + place_of(heads, slot / PAGE, head);
        for (unsigned long d = 0; d < (unsigned long)size; d++) {
            put(to_keys, d * PAGE + within, keys[d], bytes);
            put(to_values, (d / STRIP * PAGE + within) * STRIP + d % STRIP, values[d], bytes);
        }
    }
}

// sums[q] += the sum over k of factors[q][k] * lines[k], where a line is 16 cached numbers.
// Meanwhile it fetches as much from `later`, so that memory is never idle.
INLINE void add_lines(Floats sums[][ACROSS], const float *factors, long stride, const char *lines, const char *later,
                      long count, int queries, int bytes) {
    _Pragma("GCC unroll 2") for (long k = 0; k < count; k++, lines += 16 * bytes) {
        __builtin_prefetch(later + k * 16 * bytes);
        Floats line[ACROSS];
        UNROLLED for (int v = 0; v < ACROSS; v++)
            if (bytes == 4) line[v] = ((const Floats *)lines)[v];
            else line[v] = from_bfloat16((const uint16_t *)lines + v * LANES);
        UNROLLED for (int q = 0; q < queries; q++)
            UNROLLED for (int v = 0; v < ACROSS; v++)
                sums[q][v] = multiply_add(sums[q][v], splat(factors[q * stride + k]), line[v]);
    }
}

// Turns one query's products with `count` keys into weights. `open` has each key's position, or INT32_MAX if it
// is padding.
__attribute__((noinline))
static void weigh(const Heads *heads, int32_t position, const int32_t *open, long count, float *products,
                  Softmax *softmax) {
    const int32_t before = heads->window ? position - heads->window : -1;
    Floats *scores = (Floats *)products, most = splat(softmax->most);
    for (long v = 0; v < count / LANES; v++) {
        Floats score = scores[v] * heads->scale;
        if (heads->softcap) score = heads->softcap * (1.0f - 2.0f / (exponential(score * (2 / heads->softcap)) + 1.0f));
        const Ints at = ((const Ints *)open)[v];
        scores[v] = choose((at <= position) & (at > before), score, splat(-INFINITY));
        most = larger(scores[v], most);
    }
    float top = most[0];
    for (int lane = 1; lane < LANES; lane++) top = MAX(top, most[lane]);
    softmax->shrink = exponential(splat(softmax->most - top))[0];
    softmax->most = top;
    Floats total = splat(0);
    for (long v = 0; v < count / LANES; v++) total += scores[v] = exponential(scores[v] - top);
    softmax->total = softmax->total * softmax->shrink + total;
}

// Attends for `count` of one key head's queries, from the `first` on.
INLINE void attend_tile(const Attention *work, long key_head, long first, int count, int bytes) {
    const Heads *heads = work->heads;
    const long size = heads->size, sharing = heads->heads / heads->key_heads, strips = PARTS(size, STRIP);
    float queries[QUERIES][MAX_HEAD_SIZE], scores[QUERIES][BLOCK];
    Floats mixed[QUERIES][MAX_HEAD_SIZE / STRIP][ACROSS], sums[QUERIES][ACROSS];
    Softmax softmax[QUERIES];
    int32_t positions[QUERIES], open[BLOCK];

    for (int q = 0; q < count; q++) {
        const long token = (first + q) / sharing, head = key_head * sharing + (first + q) % sharing;
        const float *query = work->queries + (work->row->first + token) * work->stride + head * size;
        memcpy(queries[q], query, size * sizeof(float));
        memset(mixed[q], 0, strips * sizeof mixed[q][0]);
        positions[q] = work->row->position + token;
        softmax[q] = heads->sinks ? (Softmax){heads->sinks[head], 0, {1}} : (Softmax){-3e38f, 0, {0}};
    }

    const long context = positions[count - 1] + 1;
    const long earliest = heads->window ? MAX(0, positions[0] - heads->window + 1) : 0;
    for (long from = earliest / PAGE * PAGE, to; from < context; from = to) {
        to = MIN(from / BLOCK * BLOCK + BLOCK, context);
        for (long at = from; at < to; at += PAGE) {  // a slot past the last may hold anything, and is masked
            const long page = work->pages[at / PAGE], place = place_of(heads, page, key_head);
            UNROLLED for (int i = 0; i < count * ACROSS; i++) sums[i / ACROSS][i % ACROSS] = splat(0);
            add_lines(sums, queries[0], MAX_HEAD_SIZE, heads->keys + place, heads->values + place, size, count, bytes);
            UNROLLED for (int i = 0; i < count * ACROSS; i++)
                ((Floats *)(scores[i / ACROSS] + at - from))[i % ACROSS] = sums[i / ACROSS][i % ACROSS];
#pragma omp simd
            for (int j = 0; j < PAGE; j++)
                open[at - from + j] = work->attended[page * PAGE + j] ? (int32_t)at + j : INT32_MAX;
        }
        for (int q = 0; q < count; q++)
            weigh(heads, positions[q], open, PARTS(to - from, PAGE) * PAGE, scores[q], softmax + q);
        for (long strip = 0; strip < strips; strip++) {
            UNROLLED for (int i = 0; i < count * ACROSS; i++)
                sums[i / ACROSS][i % ACROSS] = mixed[i / ACROSS][strip][i % ACROSS] * softmax[i / ACROSS].shrink;
            for (long at = from; at < to; at += PAGE) {
                const long ahead = MIN(at + BLOCK, context - 1), within = strip * PAGE * STRIP * bytes;
                const char *lines = heads->values + place_of(heads, work->pages[at / PAGE], key_head) + within;
                const char *later = heads->keys + place_of(heads, work->pages[ahead / PAGE], key_head) + within;
                add_lines(sums, scores[0] + at - from, BLOCK, lines, later, MIN(PAGE, to - at), count, bytes);
            }
            UNROLLED for (int i = 0; i < count * ACROSS; i++)
                mixed[i / ACROSS][strip][i % ACROSS] = sums[i / ACROSS][i % ACROSS];
        }
    }

    for (int q = 0; q < count; q++) {
        const long token = work->row->first + (first + q) / sharing, head = key_head * sharing + (first + q) % sharing;
        float *out = work->mixed + (token * heads->heads + head) * size, total = 0;
        for (int lane = 0; lane < LANES; lane++) total += softmax[q].total[lane];
        const float inverse = total == 0 ? 0 : 1 / total;  // padding may see nothing
#pragma omp simd
        for (long d = 0; d < size; d++) out[d] = ((float *)mixed[q])[d] * inverse;
    }
}

// Attends for up to QUERIES of one key head's queries, in tiles of the sizes that are compiled.
INLINE void attend_some(const Attention *work, long key_head, long first, long count, int bytes) {
    if (count == QUERIES) return attend_tile(work, key_head, first, QUERIES, bytes);
    if (count >= 3) attend_tile(work, key_head, first, 3, bytes), first += 3, count -= 3;
    if (count == 2) attend_tile(work, key_head, first, 2, bytes);
    if (count == 1) attend_tile(work, key_head, first, 1, bytes);
}

// Attends for every row. The threads of the caller's team share the work.
static void attend(const Heads *heads, const PageTables *tables, const float *queries, long stride, float *mixed) {
    long job = me.rank;
    for (const Row *row = tables->rows; row < tables->rows + tables->row_count; row++) {
        const Attention work = {heads, row, tables->pages + row->table, tables->attended, queries, stride, mixed};
        const long each = row->length * heads->heads / heads->key_heads, tiles = PARTS(each, QUERIES);
        // Later tiles see more keys, so the jobs are dealt in turn, and the deal goes on from row to row.
        for (; job < heads->key_heads * tiles; job += me.size) {
            const long first = job % tiles * QUERIES;
            if (heads->bytes == 4) attend_some(&work, job / tiles, first, MIN(QUERIES, each - first), 4);
            else attend_some(&work, job / tiles, first, MIN(QUERIES, each - first), 2);
        }
        job -= heads->key_heads * tiles;
    }
    wait_for_team();
}
