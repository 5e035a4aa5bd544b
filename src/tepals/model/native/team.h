// A team of threads that all run one function, share its loops, and wait for each other between them.
//
// With OpenMP they are the threads that torch uses, so that two pools never spin against each other. Without it, as
// with Apple's clang, each call starts its own. That takes far less time than a pass.
#pragma once
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include "vectors.h"

typedef struct {
    void (*work)(const void *);
    const void *argument;
    atomic_long size;  // 0 until all its threads have started
    atomic_long joined, arrived, rounds;
} Team;

static _Thread_local struct {
    Team *team;  // null outside one
    long rank, size;
} me = {0, 0, 1};

// `for (MY_PART(i, count))` runs over this thread's part of 0:count. The threads do not wait for each other afterwards.
#define MY_PART(i, count) \
    long i = (count) * me.rank / me.size, i##_end = (count) * (me.rank + 1) / me.size; i < i##_end; i++

static void *take_part(void *shared) {
    Team *team = shared;
    while (!team->size) sched_yield();
    me.team = team, me.rank = team->joined++, me.size = team->size;
    team->work(team->argument);
    me.team = 0, me.rank = 0, me.size = 1;
    return 0;
}

#ifdef _OPENMP
int omp_get_num_threads(void);

static void wait_for_team(void) {
    if (me.size == 1) return;
#pragma omp barrier
}

static void run_as_team(long threads, void (*work)(const void *), const void *argument) {
    Team team = {work, argument};
#pragma omp parallel num_threads(threads)
    {
        team.size = omp_get_num_threads();
        take_part(&team);
    }
}

#else
#define MAX_THREADS 256
#define SPINS 2000  // before a thread that waits offers its core to others

static void wait_for_team(void) {
    if (me.size == 1) return;
    const long round = me.team->rounds;
    if (++me.team->arrived == me.size) me.team->arrived = 0, me.team->rounds++;
    for (long spins = 0; me.team->rounds == round; spins++)
        if (spins > SPINS) sched_yield();
}

static void run_as_team(long threads, void (*work)(const void *), const void *argument) {
    Team team = {work, argument};
    pthread_t others[MAX_THREADS];
    long count = 0;
    while (count + 1 < MIN(threads, MAX_THREADS) && !pthread_create(others + count, 0, take_part, &team)) count++;
    team.size = count + 1;
    take_part(&team);
    while (count) pthread_join(others[--count], 0);
}
#endif
