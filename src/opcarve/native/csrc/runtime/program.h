/* What a model's kernels and the runtime know of each other. */
#ifndef OC_PROGRAM_H
#define OC_PROGRAM_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define OC_INLINE static inline __attribute__((always_inline, unused))
#define OC_FUNCTION static __attribute__((unused))
#define OC_SHARED static __attribute__((noinline, unused))
#ifdef _WIN32
#define OC_HIDDEN
#else
#define OC_HIDDEN __attribute__((visibility("hidden")))
#endif

#if defined(__SANITIZE_ADDRESS__)
#define OC_SANITIZED 1
#elif defined(__has_feature)
#define OC_SANITIZED __has_feature(address_sanitizer)
#else
#define OC_SANITIZED 0
#endif

/* A model's .c file sets these to 0 where it can, which leaves out the code that it does not need. */
#ifndef OC_HAS_VARIANTS
#define OC_HAS_VARIANTS 1 /* Some entry has variants, or refuses sizes within its range. */
#endif
#ifndef OC_HAS_TIED_AXES
#define OC_HAS_TIED_AXES 1 /* Some axes share a size. */
#endif
#ifndef OC_SIZES_FROM_DATA
#define OC_SIZES_FROM_DATA 1
#endif

typedef struct oc_frame oc_frame;
typedef void oc_kernel(oc_frame *frame);
typedef void oc_task(oc_frame *frame, const void *job, int64_t task, float *scratch);

/* Everything that one step may touch. */
struct oc_frame {
    void **buffers;
    int64_t *sizes;
    int threads;
    unsigned features; /* A mask of those in cpu_features.h that this CPU has, and is fast at. */
    /* Runs tasks 0 to count - 1 and returns when all are done. Unless `shared`, all run on the calling thread. */
    void (*run)(oc_frame *frame, oc_task *task, const void *job, int64_t count, bool shared);
    atomic_int fault; /* 0, or which of the step's checks failed first, counted from 1. */
    int64_t fault_value;
};

OC_SHARED __attribute__((cold)) void oc_fail(oc_frame *frame, int check, int64_t value) {
    int none = 0;
    if (atomic_compare_exchange_strong(&frame->fault, &none, check)) frame->fault_value = value;
}

/* The blocks of memory. The caller's buffers follow them, the slots whose size is dynamic, and the late slots. */
enum { OC_WEIGHTS, OC_ARENA, OC_STATE, OC_FIRST_IO_BLOCK };
enum { OC_ALIGNMENT = 64 };

typedef struct {
    uint32_t block, offset; /* The offset counts units of OC_ALIGNMENT. */
} oc_place;

enum { OC_SIZE_BLOCK = INT32_MAX }; /* In place of a block: the buffer is the size whose number is `offset`. */
enum { OC_JUMP = 0xFFFF }; /* In place of a kernel: go to `detail`, unless the step has a buffer and that is true. */

typedef struct {
    uint16_t kernel, places; /* Its buffers are the next `places` entries of the program's list. */
    uint32_t first_place;
    uint32_t detail; /* A jump's target, or the first of a kernel's fault messages. */
} oc_step;

/* A dynamic axis of an input: its length is scale * sizes[slot] + offset. */
typedef struct {
    const char *name;
    int slot;
    int64_t scale, offset, low, high, example;
} oc_axis;

typedef struct {
    const char *name;
    int rank;
    bool empty;
    int16_t data_dependent_slot; /* Where the context keeps an output that it owns, or -1. */
} oc_io_spec;

typedef struct {
    uint64_t offset, bytes;
    int64_t initial; /* Where its first value lies in the weights, or -1 for zeros. */
} oc_state;

/* One graph that a caller can run. Its sizes and slots are a stretch of the program's, which it counts from 0.
 * The further variants of an entry follow the program's `entry_count` entries, and use their entry's stretch. */
typedef struct {
    const char *name;     /* Empty for a model that was built alone. */
    uint64_t arena_bytes; /* Of its buffers of fixed size. */
    int first_step, end_step, first_size, first_slot, slot_count, axis_count, input_count, io_count;
    const oc_axis *axes;
    const oc_io_spec *io;
    /* The bytes of each slot, and then of one thread's scratch. As doubles, they cannot overflow. */
    void (*measure)(const int64_t *sizes, double *bytes);
    void (*shape)(const int64_t *sizes, int port, int64_t *shape);
    /* The number of the variant that serves these sizes, or -1 less that of a fault. Null if it is always this one. */
    int (*choose)(const int64_t *sizes);
    /* The late slot that a step fills, or -1; data_dependent.h says what `bytes` gets. Null if no step needs one. */
    int (*room)(const int64_t *sizes, int step, double *bytes);
} oc_entry;

typedef struct {
    int cpu_level; /* The x86-64 level that the kernels were compiled for, or 0. */
    char identity[33];
    uint64_t weight_bytes, state_bytes;
    int64_t generator; /* Where the random generator lies in the state, or -1. */
    int entry_count, state_count, size_count, slot_count, data_dependent_count, max_io_count, max_places;
    oc_kernel *const *kernels;
    const oc_step *steps;
    const oc_place *places;
    const char *const *faults;
    const oc_state *states;
    const oc_entry *entries;
    /* Only under AddressSanitizer: the size of the buffer at one of `places`, or -1 for one of the caller's. */
    int64_t (*place_bytes)(const int64_t *sizes, uint32_t place);
    const char *entry_names; /* For messages. */
} oc_program;

enum { OC_MAX_ISA_LEVEL = 4 };

#if defined(__AVX512F__)
#define OC_CPU_LEVEL 4
#elif defined(__AVX__)
#define OC_CPU_LEVEL 3
#elif defined(__SSE3__)
#define OC_CPU_LEVEL 2
#else
#define OC_CPU_LEVEL 0
#endif

#endif
