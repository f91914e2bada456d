/* Threads, and a gate at which they sleep: on POSIX, on Windows, and in WebAssembly, which starts none. */
#ifndef OC_THREAD_H
#define OC_THREAD_H

#include "program.h"

#if defined(__wasm__)

typedef int oc_thread, oc_gate;
typedef int oc_thread_result;

OC_INLINE bool oc_thread_start(oc_thread *thread, oc_thread_result (*work)(void *), void *argument) { return false; }
OC_INLINE void oc_thread_join(oc_thread thread) {}
OC_INLINE void oc_thread_yield(void) {}
OC_INLINE long oc_process_id(void) { return 1; }
OC_INLINE void oc_gate_create(oc_gate *gate) {}
OC_INLINE void oc_gate_destroy(oc_gate *gate) {}
OC_INLINE void oc_gate_lock(oc_gate *gate) {}
OC_INLINE void oc_gate_unlock(oc_gate *gate) {}
OC_INLINE void oc_gate_wait(oc_gate *gate) {}
OC_INLINE void oc_gate_open(oc_gate *gate) {}

#elif defined(_WIN32)

#define WIN32_LEAN_AND_MEAN
#include <windows.h>

typedef HANDLE oc_thread;
typedef DWORD oc_thread_result;
typedef struct {
    SRWLOCK lock;
    CONDITION_VARIABLE opened;
} oc_gate;

OC_INLINE bool oc_thread_start(oc_thread *thread, oc_thread_result (*work)(void *), void *argument) {
    *thread = CreateThread(NULL, 0, work, argument, 0, NULL);
    return *thread != NULL;
}

OC_INLINE void oc_thread_join(oc_thread thread) {
    WaitForSingleObject(thread, INFINITE);
    CloseHandle(thread);
}

OC_INLINE void oc_thread_yield(void) { SwitchToThread(); }
OC_INLINE long oc_process_id(void) { return 1; } /* Nothing forks, and 0 stands for no process. */
OC_INLINE void oc_gate_create(oc_gate *gate) { InitializeSRWLock(&gate->lock), InitializeConditionVariable(&gate->opened); }
OC_INLINE void oc_gate_destroy(oc_gate *gate) {}
OC_INLINE void oc_gate_lock(oc_gate *gate) { AcquireSRWLockExclusive(&gate->lock); }
OC_INLINE void oc_gate_unlock(oc_gate *gate) { ReleaseSRWLockExclusive(&gate->lock); }
OC_INLINE void oc_gate_wait(oc_gate *gate) { SleepConditionVariableSRW(&gate->opened, &gate->lock, INFINITE, 0); }
OC_INLINE void oc_gate_open(oc_gate *gate) { WakeAllConditionVariable(&gate->opened); }

#else

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <unistd.h>

typedef pthread_t oc_thread;
typedef void *oc_thread_result;
typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t opened;
} oc_gate;

/* Signals are the application's business, so a thread starts with them blocked. Those that a thread raises itself
 * are left open: blocked, they would end the process without a word to the application's handler. */
OC_INLINE bool oc_thread_start(oc_thread *thread, oc_thread_result (*work)(void *), void *argument) {
    static const unsigned char own[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGSYS};
    sigset_t blocked, before;
    sigfillset(&blocked);
    for (size_t each = 0; each < sizeof own; each++) sigdelset(&blocked, own[each]);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    const bool started = pthread_create(thread, NULL, work, argument) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return started;
}

OC_INLINE void oc_thread_join(oc_thread thread) { pthread_join(thread, NULL); }
OC_INLINE void oc_thread_yield(void) { sched_yield(); }
OC_INLINE long oc_process_id(void) { return getpid(); }
OC_INLINE void oc_gate_create(oc_gate *gate) { pthread_mutex_init(&gate->lock, NULL), pthread_cond_init(&gate->opened, NULL); }
OC_INLINE void oc_gate_destroy(oc_gate *gate) { pthread_mutex_destroy(&gate->lock), pthread_cond_destroy(&gate->opened); }
OC_INLINE void oc_gate_lock(oc_gate *gate) { pthread_mutex_lock(&gate->lock); }
OC_INLINE void oc_gate_unlock(oc_gate *gate) { pthread_mutex_unlock(&gate->lock); }
OC_INLINE void oc_gate_wait(oc_gate *gate) { pthread_cond_wait(&gate->opened, &gate->lock); }
OC_INLINE void oc_gate_open(oc_gate *gate) { pthread_cond_broadcast(&gate->opened); }

#endif

#endif
