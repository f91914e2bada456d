/* Runs a model as an audio thread would, and prints how many times that called the allocator or took a lock.
 *
 *     real_time caller|heap THREADS START_ROWS
 *
 * The context is in the caller's memory or on the heap, and has START_ROWS rows when the real-time part begins. From
 * then on, any system call of the calling thread kills the process with SIGSYS, except the two that report the result.
 * The model takes x of [1..MAX_ROWS, WIDTH]. Link it with --wrap for each function that is counted below. */
#define _GNU_SOURCE
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "model.h"

#define CHECK(condition) ((condition) ? (void)0 : _exit(1))

enum { WIDTH = 64, MAX_ROWS = 48 };

static int counted_calls;

#define COUNT(type, name, parameters, arguments)                                                                       \
    type __real_##name parameters;                                                                                     \
    type __wrap_##name parameters {                                                                                    \
        counted_calls++;                                                                                               \
        return __real_##name arguments;                                                                                \
    }
COUNT(void *, malloc, (size_t bytes), (bytes))
COUNT(void *, calloc, (size_t count, size_t bytes), (count, bytes))
COUNT(void *, realloc, (void *memory, size_t bytes), (memory, bytes))
COUNT(void *, aligned_alloc, (size_t alignment, size_t bytes), (alignment, bytes))
COUNT(void, free, (void *memory), (memory))
COUNT(int, pthread_mutex_lock, (pthread_mutex_t * mutex), (mutex))

static void forbid_system_calls(void) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_write, 2, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit_group, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){sizeof rules / sizeof *rules, rules}) == 0);
}

static model_context *open_model(bool on_heap, int threads) {
    static _Alignas(64) char weights[1 << 20], memory[1 << 22];
    model_context *context;
    if (on_heap) {
        CHECK(model_open(&context, "model.weights", threads) == MODEL_OK);
        return context;
    }
    const size_t weight_bytes = fread(weights, 1, sizeof weights, fopen("model.weights", "rb"));
    CHECK(model_init(&context, memory, sizeof memory, weights, weight_bytes, threads) == MODEL_OK);
    return context;
}

/* All of x is positive, so the output whose size depends on the data is as large as these rows allow. */
static void run(model_context *context, int rows) {
    static float x[MAX_ROWS * WIDTH], product[MAX_ROWS * WIDTH];
    for (int index = 0; index < rows * WIDTH; index++) x[index] = 1;
    CHECK(model_set_size(context, "x:0", rows) == MODEL_OK && model_run(context, x, product) == MODEL_OK);
}

int main(int argc, char **argv) {
    CHECK(argc == 4);
    model_context *context = open_model(strcmp(argv[1], "heap") == 0, atoi(argv[2]));
    run(context, atoi(argv[3]));

    forbid_system_calls();
    counted_calls = 0;
    for (int rows = 1; rows <= MAX_ROWS; rows++) run(context, rows);
    CHECK(model_seed(context, 1) == MODEL_OK && model_reset(context) == MODEL_OK);
    CHECK(model_set_size(context, "x:0", MAX_ROWS + 1) == MODEL_BAD_SIZE);

    char line[16];
    CHECK(write(STDOUT_FILENO, line, (size_t)snprintf(line, sizeof line, "%d", counted_calls)) > 0);
    _exit(0);
}
