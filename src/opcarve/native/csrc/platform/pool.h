/* A persistent thread pool with work stealing.
 *
 * Each thread has its own range of tasks, which keeps its data in its own cache, and steals from the others' when
 * that is done. The caller waits only for tasks that were begun, so a worker that is asleep or off its core delays
 * nothing. Contexts may share a pool, even those of different libraries. One of them runs on it at a time. */
#ifndef OC_POOL_H
#define OC_POOL_H

#include <string.h>

#include "cores.h"
#include "float_mode.h"
#include "pages.h"
#include "thread.h"

/* A worker polls for about a millisecond, which bridges the gap between two runs, and then sleeps. */
enum { OC_PAUSES_PER_POLL = 8, OC_POLLS_BEFORE_YIELDING = 64, OC_POLLS_BEFORE_SLEEPING = 1024 };

typedef struct oc_pool oc_pool;

/* A thread and its range of tasks, in a cache line of their own. */
typedef struct {
    _Alignas(OC_ALIGNMENT) _Atomic int64_t next;
    int64_t end;
    oc_pool *pool;
    oc_thread thread;
} oc_worker;

/* The threads' scratch memory, `stride` bytes for each. */
typedef struct {
    char *start;
    size_t stride;
} oc_scratch;

/* Another library may share the pool, so this changes whenever the layout of oc_pool does. */
enum { OC_POOL_VERSION = 2 };

struct oc_pool {
    int version;
    atomic_int references;        /* The last context to release the pool stops the workers. */
    atomic_long claiming_process; /* The process in which a context is running on the pool, or 0. */
    atomic_uint epoch;            /* Odd while a job is open. */
    atomic_int active_workers, sleepers;
    atomic_int caller_core;
    atomic_bool stopping;
    oc_frame *frame;
    oc_task *task;
    const void *job;
    oc_scratch scratch;
    int requested_threads, threads;
    long process; /* The process in which the workers live. A forked child has none of them. */
    oc_condition wakeup;
    oc_worker workers[]; /* The first is the caller. */
};

OC_INLINE void oc_spin_wait(int polls) {
    for (int pause = 0; pause < OC_PAUSES_PER_POLL; pause++) {
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        __asm__ volatile("isb");
#endif
    }
    if (polls >= OC_POLLS_BEFORE_YIELDING) oc_thread_yield();
}

/* Runs the thread's own tasks, and then any that the other threads have left. */
OC_SHARED void oc_take_tasks(oc_pool *pool, int worker_index) {
    float *scratch = (float *)(pool->scratch.start + (size_t)worker_index * pool->scratch.stride);
    for (int distance = 0; distance < pool->threads; distance++) {
        oc_worker *owner = &pool->workers[(worker_index + distance) % pool->threads];
        int64_t task;
        while ((task = atomic_fetch_add_explicit(&owner->next, 1, memory_order_relaxed)) < owner->end)
            pool->task(pool->frame, pool->job, task, scratch);
    }
}

OC_FUNCTION oc_thread_result oc_worker_main(void *argument) {
    oc_worker *worker = argument;
    oc_pool *pool = worker->pool;
    unsigned seen_epoch = 0;
    oc_swap_float_mode(OC_DEFAULT_FLOAT_MODE);
    for (int polls = 0; !pool->stopping; polls++) {
        unsigned epoch = pool->epoch;
        if (epoch != seen_epoch) {
            oc_leave_core(atomic_load_explicit(&pool->caller_core, memory_order_relaxed));
            if (epoch & 1) {
                pool->active_workers++;
                if (pool->epoch == epoch) oc_take_tasks(pool, (int)(worker - pool->workers));
                pool->active_workers--;
            }
            seen_epoch = epoch;
            polls = 0;
        } else if (polls < OC_POLLS_BEFORE_SLEEPING) {
            oc_spin_wait(polls);
        } else {
            oc_condition_lock(&pool->wakeup);
            pool->sleepers++;
            while (pool->epoch == seen_epoch && !pool->stopping) oc_condition_wait(&pool->wakeup);
            pool->sleepers--;
            oc_condition_unlock(&pool->wakeup);
        }
    }
    return 0;
}

OC_FUNCTION void oc_wake_workers(oc_pool *pool) {
    if (pool->process != oc_process_id()) return;
    oc_condition_lock(&pool->wakeup);
    oc_condition_broadcast(&pool->wakeup);
    oc_condition_unlock(&pool->wakeup);
}

/* Runs `count` tasks on the pool, which the caller has claimed, and returns when all are done. */
OC_FUNCTION void oc_pool_run(oc_pool *pool, oc_frame *frame, oc_task *task, const void *job, int64_t count,
                             oc_scratch scratch) {
    atomic_store_explicit(&pool->caller_core, oc_current_core(), memory_order_relaxed);
    pool->frame = frame;
    pool->task = task;
    pool->job = job;
    pool->scratch = scratch;
    for (int index = 0; index < pool->threads; index++) {
        atomic_store_explicit(&pool->workers[index].next, count * index / pool->threads, memory_order_relaxed);
        pool->workers[index].end = count * (index + 1) / pool->threads;
    }
    pool->epoch++;
    if (pool->sleepers) oc_wake_workers(pool);
    oc_take_tasks(pool, 0);
    pool->epoch++;
    for (int polls = 0; pool->active_workers;) {
        /* After a fork, the workers that were active are not there to finish. */
        if (polls == OC_POLLS_BEFORE_YIELDING && pool->process != oc_process_id()) break;
        oc_spin_wait(polls);
        if (polls < OC_POLLS_BEFORE_YIELDING) polls++;
    }
}

/* Fewer threads start if the system allows no more; results do not depend on their number. */
OC_FUNCTION void oc_start_workers(oc_pool *pool) {
    pool->process = oc_process_id();
    pool->epoch = 0; /* A fork may have come in the middle of a job. */
    pool->active_workers = pool->sleepers = 0;
    oc_condition_create(&pool->wakeup);
    for (pool->threads = 1; pool->threads < pool->requested_threads; pool->threads++) {
        oc_worker *worker = &pool->workers[pool->threads];
        worker->pool = pool;
        if (!oc_thread_start(&worker->thread, oc_worker_main, worker)) break;
        oc_unbind_thread(worker->thread);
    }
}

/* Returns a new pool, or null if there is no memory for one. The caller then works alone. */
OC_FUNCTION oc_pool *oc_pool_create(int threads) {
    const size_t bytes = sizeof(oc_pool) + (size_t)threads * sizeof(oc_worker);
    oc_pool *pool = oc_allocate(bytes);
    if (!pool) return NULL;
    memset(pool, 0, bytes);
    pool->version = OC_POOL_VERSION;
    pool->references = 1;
    pool->requested_threads = threads;
    oc_start_workers(pool);
    return pool;
}

/* Takes the pool for one run. Returns false while another context runs on it. A claim that a forked child inherits
 * is ignored, and the child starts workers of its own. */
OC_FUNCTION bool oc_pool_claim(oc_pool *pool) {
    const long process = oc_process_id();
    if (atomic_exchange(&pool->claiming_process, process) == process) return false;
    if (pool->process != process) oc_start_workers(pool);
    return true;
}

OC_INLINE void oc_pool_unclaim(oc_pool *pool) { pool->claiming_process = 0; }

/* Drops one reference. The last one stops the workers and frees the pool. */
OC_FUNCTION void oc_pool_release(oc_pool *pool) {
    if (!pool || --pool->references > 0) return;
    if (pool->process == oc_process_id()) {
        pool->stopping = true;
        oc_wake_workers(pool);
        for (int index = 1; index < pool->threads; index++) oc_thread_join(pool->workers[index].thread);
        oc_condition_destroy(&pool->wakeup);
    }
    oc_release(pool);
}

#endif
