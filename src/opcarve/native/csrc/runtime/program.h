/* The contract between a model's generated kernels and the runtime: the frame that a kernel is given, and the tables
 * that describe a program. NAME_kernels.c fills in the tables, and run.h walks them. */
#ifndef OC_PROGRAM_H
#define OC_PROGRAM_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Every function is static, so that a library holds only what its model uses. An OC_INLINE function is always inlined,
 * an OC_SHARED one never is, and the compiler decides for an OC_FUNCTION. */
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
#define OC_SIZES_FROM_DATA 1 /* Some buffer's size depends on the inputs' values. */
#endif

typedef struct oc_frame oc_frame;
typedef void oc_kernel(oc_frame *frame);
typedef void oc_task(oc_frame *frame, const void *job, int64_t task, float *scratch);

/* A frame holds everything that one step may touch. */
struct oc_frame {
    void **buffers;
    int64_t *sizes;
    int threads;
    unsigned features; /* The bits of cpu_features.h that this CPU has, and is fast at. */
    /* Runs tasks 0 to count - 1 and returns when all are done. Unless `shared`, all run on the calling thread. */
    void (*run)(oc_frame *frame, oc_task *task, const void *job, int64_t count, bool shared);
    atomic_int fault; /* 0, or which of the step's checks failed first, counted from 1. */
    int64_t fault_value;
};

/* Records that a check of the current step failed on `value`, unless another has already. */
OC_SHARED __attribute__((cold)) void oc_fail(oc_frame *frame, int check, int64_t value) {
    int no_fault = 0;
    if (atomic_compare_exchange_strong(&frame->fault, &no_fault, check)) frame->fault_value = value;
}

/* The blocks of memory. From OC_FIRST_IO_BLOCK on come the caller's buffers, then the slots whose size is dynamic, and
 * then the data-dependent slots. */
enum { OC_WEIGHTS, OC_ARENA, OC_STATE, OC_FIRST_IO_BLOCK };
enum { OC_ALIGNMENT = 64 };

/* A place says where a buffer lies. */
typedef struct {
    uint32_t block;
    uint32_t offset; /* In units of OC_ALIGNMENT. */
} oc_place;

/* A place with this block is not in a block: its buffer is the dynamic size whose index is `offset`. */
enum { OC_SIZE_BLOCK = INT32_MAX };

/* A step with this kernel jumps to the step `detail`, unless it has a buffer that holds true. */
enum { OC_JUMP = 0xFFFF };

/* A step is a kernel and its buffers, which are `places` entries of the program's list, from `first_place` on. */
typedef struct {
    uint16_t kernel, places;
    uint32_t first_place;
    uint32_t detail; /* A jump's target, or the index of a kernel's first fault message. */
} oc_step;

/* A dynamic axis of an input. Its length is scale * sizes[slot] + offset. */
typedef struct {
    const char *name;
    int slot;
    int64_t scale, offset;
    int64_t low, high, example; /* These are lengths. */
} oc_axis;

/* An input or an output of an entry. */
typedef struct {
    const char *name;
    int rank;
    bool empty;
    int16_t data_dependent_slot; /* Where the context keeps an output that it owns, or -1. */
} oc_io_spec;

/* A tensor of the model's state, which lasts from one run to the next. */
typedef struct {
    uint64_t offset, bytes;
    int64_t initial; /* The offset of its initial value in the weights, or -1 for zeros. */
} oc_state;

/* An entry is one graph that a caller can run. Its sizes and slots are a range of the program's, which it counts from
 * 0. Further variants of an entry follow the program's `entry_count` entries, and use their entry's ranges. */
typedef struct {
    const char *name;     /* Empty for a model that was built alone. */
    uint64_t arena_bytes; /* What its buffers of fixed size take. */
    int first_step, end_step;
    int first_size, first_slot;
    int slot_count, axis_count, input_count, io_count;
    const oc_axis *axes;
    const oc_io_spec *io; /* The inputs, and then the outputs. */
    /* Writes the bytes of each slot, and then of one thread's scratch. As doubles, they cannot overflow. */
    void (*measure)(const int64_t *sizes, double *bytes);
    /* Writes the shape of an output. */
    void (*shape)(const int64_t *sizes, int io_index, int64_t *shape);
    /* Returns the index of the variant that serves these sizes, or -1 less the index of a fault message. It is null if
     * this entry serves all sizes. */
    int (*choose)(const int64_t *sizes);
    /* Returns the data-dependent slot that a step fills, or -1, and writes the bytes of the step's result and of one
     * thread's scratch. It is null if no size depends on the data. */
    int (*room)(const int64_t *sizes, int step, double *bytes);
} oc_entry;

/* A program is a model's kernels and tables, compiled for one ISA level. */
typedef struct {
    int cpu_level;     /* The x86-64 level that the kernels were compiled for, or 0. */
    char identity[33]; /* It must match the identity in the weights file. */
    uint64_t weight_bytes, state_bytes;
    int64_t generator; /* The offset of the random generator in the state, or -1. */
    int entry_count, state_count, size_count, slot_count, data_dependent_count;
    int max_io_count; /* Over all entries. */
    int max_places;   /* Over all steps. */
    oc_kernel *const *kernels;
    const oc_step *steps;
    const oc_place *places;
    const char *const *faults;
    const oc_state *states;
    const oc_entry *entries;
    /* Returns the size of the buffer at one of `places`, or -1 for the caller's. Only AddressSanitizer builds have it.
     */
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
