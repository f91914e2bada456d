/* A program that treats a build as real hosts do. `host SCENARIO` exits with 0 if all is well.
 *
 * The current folder holds model.weights, and other.weights of another training. The model takes x of [1..64, WIDTH],
 * at first [32, WIDTH]. It returns a product of the same shape, and a count of its runs. */
#define _GNU_SOURCE
#include <dirent.h>
#include <fcntl.h>
#include <fenv.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "model.h"

#define CHECK(condition) ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), _exit(1)))

enum { WIDTH = 768, ROWS = 32, MAX_ROWS = 64, UNTOUCHED = 0xA5 };

typedef struct {
    float product[MAX_ROWS * WIDTH], count;
} outputs;

static const char *const weights_path = "model.weights";
static float x[MAX_ROWS * WIDTH];
static outputs expected; /* What a first, undisturbed run gave. */
static outputs actual;

static model_context *open_model(int threads) {
    model_context *context;
    CHECK(model_open(&context, weights_path, threads) == MODEL_OK);
    return context;
}

static model_status run(model_context *context, outputs *result) {
    return model_run(context, x, result->product, &result->count);
}

static bool is_expected(const outputs *result) {
    return memcmp(result->product, expected.product, sizeof(float) * ROWS * WIDTH) == 0;
}

static bool runs_as_expected(model_context *context) {
    return run(context, &actual) == MODEL_OK && is_expected(&actual);
}

static int thread_count(void) {
    DIR *tasks = opendir("/proc/self/task");
    int count = -2; /* The folder also lists . and .. */
    while (readdir(tasks)) count++;
    closedir(tasks);
    return count;
}

static void wait_for_success(pid_t child) {
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

static void shell(const char *command) { CHECK(system(command) == 0); }

/* Files */

static void overwritten_between_runs(void) {
    model_context *context = open_model(2);
    shell("cp -p model.weights kept && touch -d yesterday model.weights");
    CHECK(runs_as_expected(context));
    const char *changes[] = {
        "cp other.weights model.weights",
        "touch -r model.weights time && cp other.weights model.weights && touch -r time model.weights",
        "truncate -s 5000 model.weights",
        "truncate -s 0 model.weights",
        "printf x | dd of=model.weights bs=1 seek=100000 conv=notrunc status=none && touch -d tomorrow model.weights",
    };
    for (size_t index = 0; index < sizeof changes / sizeof *changes; index++) {
        shell(changes[index]);
        CHECK(run(context, &actual) == MODEL_WEIGHTS_MISMATCH && strstr(model_last_error(context), "overwritten"));
        CHECK(model_reset(context) == MODEL_WEIGHTS_MISMATCH);
        shell("cp kept model.weights");
        CHECK(runs_as_expected(context));
    }
    shell("cp other.weights new && mv new model.weights");
    CHECK(runs_as_expected(context));
}

static pid_t writer;

static void start_writer(void *user, int step, void *const *buffers) {
    if (writer) return;
    writer = fork();
    if (writer == 0) _exit(open(weights_path, O_WRONLY | O_TRUNC) < 0);
    usleep(100000); /* Time enough to truncate the file, if nothing stops it. */
}

static void cut_during_a_run(void) {
    model_context *context = open_model(2);
    model_observe(context, start_writer, NULL);
    CHECK(runs_as_expected(context));
    CHECK(run(context, &actual) == MODEL_WEIGHTS_MISMATCH || is_expected(&actual));
    wait_for_success(writer);
    CHECK(run(context, &actual) == MODEL_WEIGHTS_MISMATCH);
}

/* The parent's runs must not end the lease of a child that inherited the context. */
static void cut_under_parent_and_child(void) {
    model_context *context = open_model(1);
    const pid_t child = fork();
    if (child == 0) model_observe(context, start_writer, NULL);
    while (run(context, &actual) == MODEL_OK) CHECK(is_expected(&actual));
    if (child == 0) _exit(0);
    wait_for_success(child);
}

static void write_in_place(void *descriptor, int step, void *const *buffers) {
    const struct timespec another_time[2] = {{1, 0}, {1, 0}};
    CHECK(pwrite(*(int *)descriptor, "x", 1, 100000) == 1 && futimens(*(int *)descriptor, another_time) == 0);
}

/* No lease is given on a file that is open for writing. */
static void changed_during_a_run_without_a_lease(void) {
    int descriptor = open(weights_path, O_WRONLY);
    model_context *context = open_model(1);
    CHECK(runs_as_expected(context));
    model_observe(context, write_in_place, &descriptor);
    CHECK(run(context, &actual) == MODEL_WEIGHTS_MISMATCH);
}

/* A file server holds such a lease for a client, and gives it up when SIGIO tells it of another reader. */
static void under_a_write_lease(void) {
    int ready[2];
    char byte;
    CHECK(pipe(ready) == 0);
    if (fork() == 0) {
        alarm(60);
        CHECK(fcntl(open(weights_path, O_RDWR), F_SETLEASE, F_WRLCK) == 0 && write(ready[1], "", 1) == 1);
        pause();
    }
    close(ready[1]);
    CHECK(read(ready[0], &byte, 1) == 1 && runs_as_expected(open_model(1)));
}

/* Forks, signals and floating point */

static void forked_between_runs(void) {
    model_context *context = open_model(3);
    const pid_t child = fork();
    CHECK(runs_as_expected(context) && thread_count() == 3);
    model_close(context);
    if (child == 0) _exit(0);
    wait_for_success(child);
}

static atomic_bool is_inside_run;

static void stay_inside(void *user, int step, void *const *buffers) {
    is_inside_run = true;
    for (;;) pause();
}

static void *run_once(void *context) {
    run(context, &actual);
    return NULL;
}

static void forked_during_a_run(void) {
    model_context *context = open_model(3);
    pthread_t thread;
    model_observe(context, stay_inside, NULL);
    pthread_create(&thread, NULL, run_once, context);
    while (!is_inside_run) usleep(100);
    const pid_t child = fork();
    if (child != 0) return wait_for_success(child);
    model_observe(context, NULL, NULL);
    CHECK(run(context, &actual) == MODEL_BAD_ARGUMENT && strstr(model_last_error(context), "reset"));
    CHECK(model_reset(context) == MODEL_OK && runs_as_expected(context) && actual.count == 1 && thread_count() == 3);
}

static void on_fault(int signal) {
    if (gettid() != getpid()) _exit(0);
    sleep(20); /* The workers take the tasks that remain. */
    _exit(1);
}

static void fault_in_a_worker(void) {
    model_context *context = open_model(3);
    sigaction(SIGSEGV, &(struct sigaction){.sa_handler = on_fault}, NULL);
    model_run(context, x, mmap(NULL, sizeof expected, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), &actual.count);
    CHECK(!"the output cannot be written");
}

static bool flushes(void) {
    volatile float tiny = 1e-30f;
    volatile float smaller = tiny * 1e-10f;
    return smaller == 0;
}

static void toggle_flush_to_zero(void) {
#ifdef __x86_64__
    __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() ^ 0x8040);
#else
    __builtin_aarch64_set_fpcr(__builtin_aarch64_get_fpcr() ^ 1 << 24);
#endif
}

/* A worker that is slow to wake takes no task, so one run would not show its mode. */
static bool always_runs_as_expected(model_context *context) {
    for (int attempt = 0; attempt < 5; attempt++)
        if (!runs_as_expected(context)) return false;
    return true;
}

static void rounding_is_changed(void) {
    model_context *alone = open_model(1);
    model_context *before = open_model(3);
    fesetround(FE_UPWARD);
    CHECK(runs_as_expected(alone) && always_runs_as_expected(before) && always_runs_as_expected(open_model(3)));
    CHECK(fegetround() == FE_UPWARD);
}

static void flush_to_zero_is_kept_on_every_thread(void) {
    static outputs subnormal;
    for (size_t element = 0; element < sizeof x / sizeof *x; element++) x[element] *= 1e-38f;
    model_context *alone = open_model(1);
    model_context *before = open_model(3);
    CHECK(run(alone, &subnormal) == MODEL_OK && subnormal.product[0] != 0);
    toggle_flush_to_zero();
    model_context *after = open_model(3);
    memset(&expected, 0, sizeof expected);
    CHECK(runs_as_expected(alone) && always_runs_as_expected(before) && always_runs_as_expected(after));
    CHECK(flushes());
    toggle_flush_to_zero();
    expected = subnormal;
    CHECK(runs_as_expected(before) && runs_as_expected(after) && !flushes());
}

/* As systemd's SystemCallFilter=~@resources does. The filter is this process's own. */
static void setting_affinity_is_fatal(void) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_sched_setaffinity, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
    };
    cpu_set_t one_core = {0}; /* So that a worker finds itself on its caller's core, and would like to leave. */
    CPU_SET(sched_getcpu(), &one_core);
    CHECK(sched_setaffinity(0, sizeof one_core, &one_core) == 0 && prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){sizeof rules / sizeof *rules, rules}) == 0);
    CHECK(always_runs_as_expected(open_model(3)) && runs_as_expected(open_model(0)));
}

/* Checksums, the caller's memory and shared threads */

static char *read_weights(size_t *bytes) {
    const int file = open(weights_path, O_RDONLY);
    *bytes = (size_t)lseek(file, 0, SEEK_END);
    return mmap(NULL, *bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE, file, 0);
}

static void damaged_weights_do_not_open(void) {
    static _Alignas(64) char memory[MODEL_MEMORY_BYTES];
    shell("printf x | dd of=model.weights bs=1 seek=4500000 conv=notrunc status=none");
    size_t bytes;
    const char *weights = read_weights(&bytes);
    model_context *context;
    CHECK(model_open(&context, weights_path, 3) == MODEL_WEIGHTS_DAMAGED && !context);
    CHECK(model_open_at_level(&context, weights_path, 1, 4) == MODEL_WEIGHTS_DAMAGED && !context);
    CHECK(model_open_memory(&context, weights, bytes, 2) == MODEL_WEIGHTS_DAMAGED && !context);
    CHECK(model_init(&context, memory, sizeof memory, weights, bytes, 1) == MODEL_WEIGHTS_DAMAGED && !context);
    while (thread_count() != 1) usleep(100);
    CHECK(model_open_unchecked(&context, weights_path, 2, 0) == MODEL_OK && run(context, &actual) == MODEL_OK);
    CHECK(model_verify_weights(context) == MODEL_WEIGHTS_DAMAGED);
    CHECK(model_open_memory_unchecked(&context, weights, bytes, 1) == MODEL_OK);
    CHECK(model_init_unchecked(&context, memory, sizeof memory, weights, bytes, 1) == MODEL_OK);
    shell("printf x | dd of=other.weights bs=1 seek=32 conv=notrunc status=none"); /* This is in the identity. */
    CHECK(model_open_unchecked(&context, "other.weights", 1, 0) == MODEL_WEIGHTS_MISMATCH);
}

static void weights_are_verified_on_request(void) {
    size_t bytes;
    char *weights = read_weights(&bytes);
    model_context *context;
    CHECK(model_verify_weights(open_model(1)) == MODEL_OK &&
          model_open_memory(&context, weights, bytes, 1) == MODEL_OK);
    const size_t offsets[] = {24, 31, 64, bytes / 3, bytes - 1};
    for (size_t index = 0; index < sizeof offsets / sizeof *offsets; index++) {
        weights[offsets[index]] ^= 1;
        CHECK(model_verify_weights(context) == MODEL_WEIGHTS_DAMAGED && strstr(model_last_error(context), "checksum"));
        weights[offsets[index]] ^= 1;
    }
    CHECK(model_verify_weights(context) == MODEL_OK);
}

static int allocations;
void *__real_aligned_alloc(size_t alignment, size_t bytes);

void *__wrap_aligned_alloc(size_t alignment, size_t bytes) {
    allocations++;
    return __real_aligned_alloc(alignment, bytes);
}

static void memory_is_the_callers(void) {
    static _Alignas(64) unsigned char memory[MODEL_MEMORY_BYTES + (1 << 20)];
    size_t length;
    const char *weights = read_weights(&length);
    model_context *context;
    const int64_t max_rows = MAX_ROWS;
    const int64_t too_many = MAX_ROWS + 1;
    CHECK(model_memory_bytes(1, &max_rows) == MODEL_MEMORY_BYTES && model_memory_bytes(1, &too_many) == 0 &&
          model_memory_bytes(-1, NULL) == 0);
    CHECK(model_init(&context, memory + 8, MODEL_MEMORY_BYTES, weights, length, 1) == MODEL_BAD_ARGUMENT && !context);
    CHECK(model_init(&context, NULL, MODEL_MEMORY_BYTES, weights, length, 1) == MODEL_BAD_ARGUMENT);
    CHECK(model_init(&context, memory, MODEL_MEMORY_BYTES, weights, length - 1, 1) == MODEL_WEIGHTS_DAMAGED);
    CHECK(model_init(&context, memory, 0, weights, length, 1) == MODEL_OUT_OF_MEMORY);
    for (int threads = 1; threads <= 3; threads += 2) {
        const size_t example_bytes = model_memory_bytes(threads, NULL);
        const size_t max_bytes = model_memory_bytes(threads, &max_rows);
        CHECK(example_bytes < max_bytes && max_bytes < sizeof memory);
        CHECK(model_init(&context, memory, example_bytes - 1, weights, length, threads) == MODEL_OUT_OF_MEMORY &&
              !context);
        for (size_t bytes = max_bytes - 1; bytes <= max_bytes; bytes++) {
            memset(memory, UNTOUCHED, sizeof memory);
            allocations = 0;
            CHECK(model_init(&context, memory, bytes, weights, length, threads) == MODEL_OK);
            CHECK(model_set_size(context, "x:0", max_rows) == (bytes == max_bytes ? MODEL_OK : MODEL_OUT_OF_MEMORY));
            CHECK(runs_as_expected(context) && actual.count == 1);
            model_close(context);
            CHECK(threads > 1 || allocations == 0);
            for (size_t index = bytes; index < sizeof memory; index++) CHECK(memory[index] == UNTOUCHED);
        }
    }
}

static void *run_often(void *context) {
    static _Thread_local outputs thread_outputs;
    for (int index = 0; index < 30; index++)
        CHECK(run(context, &thread_outputs) == MODEL_OK && is_expected(&thread_outputs));
    return NULL;
}

static void threads_are_shared(void) {
    model_context *owner = open_model(3);
    model_context *left = open_model(1);
    model_context *right = open_model(1);
    CHECK(model_use_thread_pool(left, model_thread_pool(owner)) == MODEL_OK &&
          model_use_thread_pool(right, model_thread_pool(left)) == MODEL_OK);
    model_close(owner);
    CHECK(runs_as_expected(left) && runs_as_expected(right) && thread_count() == 3);
    pthread_t thread;
    pthread_create(&thread, NULL, run_often, left);
    run_often(right);
    pthread_join(thread, NULL);
    model_close(left);
    CHECK(model_use_thread_pool(right, NULL) == MODEL_OK && runs_as_expected(right));
    while (thread_count() != 1) usleep(100);
}

int main(int argc, char **argv) {
    alarm(60);
    for (size_t index = 0; index < sizeof x / sizeof *x; index++) x[index] = (float)rand() / RAND_MAX;
    model_context *context = open_model(1);
    CHECK(run(context, &expected) == MODEL_OK);
    model_close(context);
#define SCENARIO(name)                                                                                                 \
    if (strcmp(argv[1], #name) == 0) return name(), 0
    SCENARIO(overwritten_between_runs);
    SCENARIO(cut_during_a_run);
    SCENARIO(cut_under_parent_and_child);
    SCENARIO(changed_during_a_run_without_a_lease);
    SCENARIO(under_a_write_lease);
    SCENARIO(forked_between_runs);
    SCENARIO(forked_during_a_run);
    SCENARIO(fault_in_a_worker);
    SCENARIO(rounding_is_changed);
    SCENARIO(flush_to_zero_is_kept_on_every_thread);
    SCENARIO(setting_affinity_is_fatal);
    SCENARIO(damaged_weights_do_not_open);
    SCENARIO(weights_are_verified_on_request);
    SCENARIO(memory_is_the_callers);
    SCENARIO(threads_are_shared);
    return 2;
}
