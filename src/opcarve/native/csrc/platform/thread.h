/* Threads, and a condition variable with its mutex, for POSIX, Windows and WebAssembly, which starts no threads. */
#ifndef OC_THREAD_H
#define OC_THREAD_H

#include "program.h"

#if defined(__wasm__)

typedef int oc_thread, oc_condition;
typedef int oc_thread_result;

OC_INLINE bool oc_thread_start(oc_thread *thread, oc_thread_result (*work)(void *), void *argument) { return false; }
OC_INLINE void oc_thread_join(oc_thread thread) {}
OC_INLINE void oc_thread_yield(void) {}
OC_INLINE long oc_process_id(void) { return 1; }
OC_INLINE void oc_condition_create(oc_condition *condition) {}
OC_INLINE void oc_condition_destroy(oc_condition *condition) {}
OC_INLINE void oc_condition_lock(oc_condition *condition) {}
OC_INLINE void oc_condition_unlock(oc_condition *condition) {}
OC_INLINE void oc_condition_wait(oc_condition *condition) {}
OC_INLINE void oc_condition_broadcast(oc_condition *condition) {}

#elif defined(_WIN32)

#define WIN32_LEAN_AND_MEAN
#include <windows.h>

typedef HANDLE oc_thread;
typedef DWORD oc_thread_result;
typedef struct {
    SRWLOCK lock;
    CONDITION_VARIABLE variable;
} oc_condition;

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
OC_INLINE void oc_condition_create(oc_condition *condition) {
    InitializeSRWLock(&condition->lock);
    InitializeConditionVariable(&condition->variable);
}
OC_INLINE void oc_condition_destroy(oc_condition *condition) {}
OC_INLINE void oc_condition_lock(oc_condition *condition) { AcquireSRWLockExclusive(&condition->lock); }
OC_INLINE void oc_condition_unlock(oc_condition *condition) { ReleaseSRWLockExclusive(&condition->lock); }
OC_INLINE void oc_condition_wait(oc_condition *condition) {
    SleepConditionVariableSRW(&condition->variable, &condition->lock, INFINITE, 0);
}
OC_INLINE void oc_condition_broadcast(oc_condition *condition) { WakeAllConditionVariable(&condition->variable); }

#else

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <unistd.h>

typedef pthread_t oc_thread;
typedef void *oc_thread_result;
typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t variable;
} oc_condition;

/* Signals are the application's business, so a thread starts with them blocked. Those that a thread raises itself
 * are left open: blocked, they would end the process without a word to the application's handler. */
OC_INLINE bool oc_thread_start(oc_thread *thread, oc_thread_result (*work)(void *), void *argument) {
    static const unsigned char synchronous[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGSYS};
    sigset_t blocked, previous;
    sigfillset(&blocked);
    for (size_t index = 0; index < sizeof synchronous; index++) sigdelset(&blocked, synchronous[index]);
    pthread_sigmask(SIG_SETMASK, &blocked, &previous);
    const bool started = pthread_create(thread, NULL, work, argument) == 0;
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    return started;
}

OC_INLINE void oc_thread_join(oc_thread thread) { pthread_join(thread, NULL); }
OC_INLINE void oc_thread_yield(void) { sched_yield(); }
OC_INLINE long oc_process_id(void) { return getpid(); }
OC_INLINE void oc_condition_create(oc_condition *condition) {
    pthread_mutex_init(&condition->lock, NULL);
    pthread_cond_init(&condition->variable, NULL);
}
OC_INLINE void oc_condition_destroy(oc_condition *condition) {
    pthread_mutex_destroy(&condition->lock);
    pthread_cond_destroy(&condition->variable);
}
OC_INLINE void oc_condition_lock(oc_condition *condition) { pthread_mutex_lock(&condition->lock); }
OC_INLINE void oc_condition_unlock(oc_condition *condition) { pthread_mutex_unlock(&condition->lock); }
OC_INLINE void oc_condition_wait(oc_condition *condition) { pthread_cond_wait(&condition->variable, &condition->lock); }
OC_INLINE void oc_condition_broadcast(oc_condition *condition) { pthread_cond_broadcast(&condition->variable); }

#endif

#endif
