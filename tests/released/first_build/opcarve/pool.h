/* A persistent thread pool.
 *
 * Each thread has its own run of tasks, which keeps its data in its own cache, and takes from the others' when that
 * is done. The caller waits only for tasks that were begun, so a worker that is asleep or off its core delays nothing.
 */
#ifndef OC_POOL_H
#define OC_POOL_H

#include <string.h>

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

struct oc_pool {
    atomic_uint epoch; /* Odd while a job is open. */
    atomic_int inside, sleepers;
    atomic_bool stopping;
    oc_frame *frame;
    oc_task *task;
    const void *job;
    char *scratch;
    size_t scratch_bytes;
    int threads;
    oc_worker *workers; /* The first is the caller. */
    long process;       /* A forked child has no workers, and must not wait for them. */
    oc_gate gate;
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
    float *scratch = (float *)(pool->scratch + (size_t)self * pool->scratch_bytes);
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
    for (int polls = 0; !pool->stopping; polls++) {
        unsigned epoch = pool->epoch;
        if (epoch != seen) {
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
    if (pool->process != oc_process()) return;
    oc_gate_lock(&pool->gate);
    oc_gate_open(&pool->gate);
    oc_gate_unlock(&pool->gate);
}

OC_FUNCTION void oc_pool_run(oc_pool *pool, oc_frame *frame, oc_task *task, const void *job, int64_t count, bool shared) {
    if (!shared || count < 2 || pool->threads == 1) {
        for (int64_t each = 0; each < count; each++) task(frame, job, each, (float *)pool->scratch);
        return;
    }
    pool->frame = frame;
    pool->task = task;
    pool->job = job;
    for (int each = 0; each < pool->threads; each++) {
        atomic_store_explicit(&pool->workers[each].next, count * each / pool->threads, memory_order_relaxed);
        pool->workers[each].end = count * (each + 1) / pool->threads;
    }
    pool->epoch++;
    if (pool->sleepers) oc_wake(pool);
    oc_take_tasks(pool, 0);
    pool->epoch++;
    for (int polls = 0; pool->inside; polls += polls < OC_POLLS_BEFORE_YIELDING) {
        if (polls == OC_POLLS_BEFORE_YIELDING && pool->process != oc_process()) break;
        oc_relax(polls);
    }
}

/* Fewer threads start if the system allows no more; results do not depend on their number. */
OC_FUNCTION bool oc_pool_start(oc_pool *pool, int threads) {
    pool->workers = oc_allocate((size_t)threads * sizeof(oc_worker));
    if (!pool->workers) return false;
    memset(pool->workers, 0, (size_t)threads * sizeof(oc_worker));
    pool->process = oc_process();
    oc_gate_create(&pool->gate);
    for (pool->threads = 1; pool->threads < threads; pool->threads++) {
        oc_worker *worker = &pool->workers[pool->threads];
        worker->pool = pool;
        if (!oc_thread_start(&worker->thread, oc_serve, worker)) break;
    }
    return true;
}

OC_FUNCTION void oc_pool_stop(oc_pool *pool) {
    if (pool->workers && pool->process == oc_process()) {
        pool->stopping = true;
        oc_wake(pool);
        for (int each = 1; each < pool->threads; each++) oc_thread_join(pool->workers[each].thread);
        oc_gate_destroy(&pool->gate);
    }
    oc_release(pool->workers);
}

#endif
