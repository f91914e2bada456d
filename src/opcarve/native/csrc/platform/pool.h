/* A persistent thread pool.
 *
 * Each thread has its own run of tasks, which keeps its data in its own cache, and takes from the others' when that
 * is done. The caller waits only for tasks that were begun, so a worker that is asleep or off its core delays nothing.
 * Contexts may share a pool, even those of different libraries. One of them runs on it at a time.
 */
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

typedef struct {
    _Alignas(OC_ALIGNMENT) _Atomic int64_t next;
    int64_t end;
    oc_pool *pool;
    oc_thread thread;
} oc_worker;

/* Each thread's own working memory, one after another. */
typedef struct {
    char *start;
    size_t stride;
} oc_scratch;

enum { OC_POOL_VERSION = 2 }; /* Another library reads these fields too, so it changes whenever they do. */

struct oc_pool {
    int version;
    atomic_int contexts; /* The last one to leave stops the workers. */
    atomic_long claimed; /* The process in which a context is running on the pool, or 0. */
    atomic_uint epoch;   /* Odd while a job is open. */
    atomic_int inside, sleepers;
    atomic_int core; /* The caller's. */
    atomic_bool stopping;
    oc_frame *frame;
    oc_task *task;
    const void *job;
    oc_scratch scratch;
    int wanted, threads;
    long process; /* Where the workers live: a forked child has none of them. */
    oc_gate gate;
    oc_worker workers[]; /* The first is the caller. */
};

OC_INLINE void oc_relax(int polls) {
    for (int pause = 0; pause < OC_PAUSES_PER_POLL; pause++) {
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        __asm__ volatile("isb");
#endif
    }
    if (polls >= OC_POLLS_BEFORE_YIELDING) oc_thread_yield();
}

OC_SHARED void oc_take_tasks(oc_pool *pool, int self) {
    float *scratch = (float *)(pool->scratch.start + (size_t)self * pool->scratch.stride);
    for (int turn = 0; turn < pool->threads; turn++) {
        oc_worker *owner = &pool->workers[(self + turn) % pool->threads];
        int64_t task;
        while ((task = atomic_fetch_add_explicit(&owner->next, 1, memory_order_relaxed)) < owner->end)
            pool->task(pool->frame, pool->job, task, scratch);
    }
}

OC_FUNCTION oc_thread_result oc_serve(void *argument) {
    oc_worker *self = argument;
    oc_pool *pool = self->pool;
    unsigned seen = 0;
    oc_swap_float_mode(OC_DEFAULT_FLOAT_MODE);
    for (int polls = 0; !pool->stopping; polls++) {
        unsigned epoch = pool->epoch;
        if (epoch != seen) {
            oc_leave_core(atomic_load_explicit(&pool->core, memory_order_relaxed));
            if (epoch & 1) {
                pool->inside++;
                if (pool->epoch == epoch) oc_take_tasks(pool, (int)(self - pool->workers));
                pool->inside--;
            }
            seen = epoch;
            polls = 0;
        } else if (polls < OC_POLLS_BEFORE_SLEEPING) {
            oc_relax(polls);
        } else {
            oc_gate_lock(&pool->gate);
            pool->sleepers++;
            while (pool->epoch == seen && !pool->stopping) oc_gate_wait(&pool->gate);
            pool->sleepers--;
            oc_gate_unlock(&pool->gate);
        }
    }
    return 0;
}

OC_FUNCTION void oc_wake(oc_pool *pool) {
    if (pool->process != oc_process_id()) return;
    oc_gate_lock(&pool->gate);
    oc_gate_open(&pool->gate);
    oc_gate_unlock(&pool->gate);
}

/* The caller has claimed the pool. */
OC_FUNCTION void oc_pool_run(oc_pool *pool, oc_frame *frame, oc_task *task, const void *job, int64_t count, oc_scratch scratch) {
    atomic_store_explicit(&pool->core, oc_current_core(), memory_order_relaxed);
    pool->frame = frame;
    pool->task = task;
    pool->job = job;
    pool->scratch = scratch;
    for (int each = 0; each < pool->threads; each++) {
        atomic_store_explicit(&pool->workers[each].next, count * each / pool->threads, memory_order_relaxed);
        pool->workers[each].end = count * (each + 1) / pool->threads;
    }
    pool->epoch++;
    if (pool->sleepers) oc_wake(pool);
    oc_take_tasks(pool, 0);
    pool->epoch++;
    for (int polls = 0; pool->inside; polls += polls < OC_POLLS_BEFORE_YIELDING) {
        if (polls == OC_POLLS_BEFORE_YIELDING && pool->process != oc_process_id()) break;
        oc_relax(polls);
    }
}

/* Fewer threads start if the system allows no more; results do not depend on their number. */
OC_FUNCTION void oc_start_workers(oc_pool *pool) {
    pool->process = oc_process_id();
    pool->epoch = 0; /* A fork may have come in the middle of a job. */
    pool->inside = pool->sleepers = 0;
    oc_gate_create(&pool->gate);
    for (pool->threads = 1; pool->threads < pool->wanted; pool->threads++) {
        oc_worker *worker = &pool->workers[pool->threads];
        worker->pool = pool;
        if (!oc_thread_start(&worker->thread, oc_serve, worker)) break;
        oc_unbind(worker->thread);
    }
}

/* Null if there is no memory for it, and the caller then works alone. */
OC_FUNCTION oc_pool *oc_pool_create(int threads) {
    const size_t bytes = sizeof(oc_pool) + (size_t)threads * sizeof(oc_worker);
    oc_pool *pool = oc_allocate(bytes);
    if (!pool) return NULL;
    memset(pool, 0, bytes);
    pool->version = OC_POOL_VERSION;
    pool->contexts = 1;
    pool->wanted = threads;
    oc_start_workers(pool);
    return pool;
}

/* False while another context runs on the pool. A claim that a child inherits from its parent counts for nothing. */
OC_FUNCTION bool oc_pool_claim(oc_pool *pool) {
    const long process = oc_process_id();
    if (atomic_exchange(&pool->claimed, process) == process) return false;
    if (pool->process != process) oc_start_workers(pool);
    return true;
}

OC_INLINE void oc_pool_hand_back(oc_pool *pool) { pool->claimed = 0; }

OC_FUNCTION void oc_pool_release(oc_pool *pool) {
    if (!pool || --pool->contexts > 0) return;
    if (pool->process == oc_process_id()) {
        pool->stopping = true;
        oc_wake(pool);
        for (int each = 1; each < pool->threads; each++) oc_thread_join(pool->workers[each].thread);
        oc_gate_destroy(&pool->gate);
    }
    oc_release(pool);
}

#endif
