/* A context holds one caller's weights, memory and threads. This file defines it, and what surrounds each run. */
#ifndef OC_CONTEXT_H
#define OC_CONTEXT_H

#include <stdarg.h>
#include <stdio.h>

#include "arena.h"
#include "checksum.h"
#include "file.h"

typedef void oc_observer(void *user, int step, void *const *buffers);

enum { OC_LENGTH_NOT_SET = -1 };

typedef struct {
    oc_frame frame; /* It comes first, so that a frame can be cast to its context. */
    const oc_program *program;
    char **blocks;                /* The base address of each block that an oc_place can name. */
    int64_t *sizes;               /* The dynamic sizes of all entries. The frame points to the running entry's. */
    int64_t *set_lengths;         /* What the caller last set each axis to, or OC_LENGTH_NOT_SET. */
    double *slot_starts;          /* The offset of each dynamic slot in the arena. */
    char *memory;                 /* The arena, and then the scratch. */
    size_t memory_bytes;          /* The capacity of `memory`. */
    size_t arranged_bytes;        /* How much of it the arena and the scratch take. */
    double *data_dependent_bytes; /* The capacity of each data-dependent slot. */
    const oc_entry *finished;     /* The variant whose outputs the data-dependent slots hold, if any. */
    oc_scratch scratch;
    bool on_heap; /* Otherwise all memory is the caller's, and cannot grow. */
    int threads;
    oc_pool *pool;     /* Null for one thread. */
    oc_file file;      /* All zeros if the weights are in the caller's memory. */
    uint32_t checksum; /* That of the weights when they were opened. Retrained ones differ in no other field. */

    /* These three describe the run in progress. */
    bool running;
    bool has_pool;
    oc_float_mode host_mode;

    oc_observer *observer;
    void *observer_data;
    /* Further functions of a build, such as generation's, may keep memory that a reset empties and closing frees. */
    void *extension;
    void (*reset_extension)(void *extension, bool is_closing);
    char error[496];
} oc_context;

/* Records a message as the context's last error, and returns `status`. */
__attribute__((format(printf, 3, 4))) OC_FUNCTION int oc_refuse(oc_context *context, int status, const char *format,
                                                                ...) {
    va_list values;
    va_start(values, format);
    vsnprintf(context->error, sizeof context->error, format, values);
    va_end(values);
    return status;
}

/* In the caller's memory, each run starts with empty slots, so that whether it fits does not depend on earlier runs. */
OC_INLINE void oc_clear_data_dependent_slots(oc_context *context) {
    for (int slot = 0; !context->on_heap && slot < context->program->data_dependent_count; slot++)
        context->data_dependent_bytes[slot] = 0;
}

/* Lays out the arena, the dynamic slots and each thread's scratch for the current sizes. Memory only grows. */
OC_FUNCTION int oc_arrange_memory(oc_context *context) {
    const oc_program *program = context->program;
    const oc_memory_needs needs = oc_lay_out_arena(program, context->sizes, context->slot_starts);
    const double total = oc_total_bytes(needs, context->threads);
    if (!context->memory || total > (double)context->memory_bytes) {
        if (!context->on_heap)
            return oc_refuse(context, OC_OUT_OF_MEMORY,
                             "the context needs %.0f bytes more than it was given; give it more memory",
                             total - (double)context->memory_bytes);
        char *memory = total < (double)(SIZE_MAX / 2) ? oc_allocate((size_t)total) : NULL;
        if (!memory)
            return oc_refuse(context, OC_OUT_OF_MEMORY, "cannot allocate %.0f bytes; use smaller sizes", total);
        oc_release(context->memory);
        context->memory = memory;
        context->memory_bytes = (size_t)total;
    }
    context->blocks[OC_ARENA] = context->memory;
    for (int slot = 0; slot < program->slot_count; slot++)
        context->blocks[OC_FIRST_IO_BLOCK + program->max_io_count + slot] =
            context->memory + (size_t)context->slot_starts[slot];
    context->scratch = (oc_scratch){context->memory + (size_t)needs.arena, (size_t)needs.scratch};
    if (OC_SIZES_FROM_DATA) {
        context->arranged_bytes = (size_t)total;
        context->finished = NULL;
        oc_clear_data_dependent_slots(context);
    }
    return OC_OK;
}

/* Undoes oc_lock_weights. Returns `status` if the weights were `intact` and stayed so, and otherwise an error. */
OC_FUNCTION int oc_unlock_weights(oc_context *context, bool intact, int status) {
    if (oc_file_unlock(&context->file) && intact) return status;
    return oc_refuse(
        context, OC_WEIGHTS_MISMATCH,
        "the weights file was overwritten while in use; open the model again, and replace files by renaming");
}

/* Keeps writers out of a mapped weights file, and checks that it has not changed. The weights may be read if this
 * succeeds. A file that was only touched, or was given the same bytes again, is accepted. */
OC_FUNCTION int oc_lock_weights(oc_context *context) {
    oc_file *file = &context->file;
    if (!file->is_mapped) return OC_OK;
    const oc_stamp now = oc_file_lock(file);
    /* The header is read every time, since a copy can keep the old modification time. */
    if (now.length != file->stamp.length || oc_check_weights(context->program, file->bytes, now.length) != OC_OK ||
        oc_stored_checksum(file->bytes) != context->checksum ||
        (now.modified != file->stamp.modified && !oc_checksum_matches(file->bytes, now.length, context->pool)))
        return oc_unlock_weights(context, false, OC_OK);
    file->stamp = now;
    return OC_OK;
}

OC_FUNCTION int oc_verify_weights(oc_context *context) {
    if (!context) return OC_BAD_ARGUMENT;
    int status = oc_lock_weights(context);
    if (status != OC_OK) return status;
    if (!oc_checksum_matches(context->blocks[OC_WEIGHTS], (size_t)context->program->weight_bytes, context->pool))
        status = oc_refuse(context, OC_WEIGHTS_DAMAGED, "the weights do not match their checksum; copy them again");
    return oc_unlock_weights(context, true, status);
}

/* Returns the generator's two words, its seed and its count of draws, or null if the model draws no random numbers. */
OC_INLINE uint64_t *oc_random_state(oc_context *context) {
    if (context->program->generator < 0) return NULL;
    return (uint64_t *)(void *)(context->blocks[OC_STATE] + context->program->generator);
}

OC_FUNCTION int oc_seed(oc_context *context, uint64_t seed) {
    if (!context) return OC_BAD_ARGUMENT;
    uint64_t *generator = oc_random_state(context);
    if (generator) {
        generator[0] = seed;
        generator[1] = 0;
    }
    return OC_OK;
}

/* Gives the model's state its initial values. The seed is kept. */
OC_FUNCTION int oc_reset(oc_context *context) {
    if (!context) return OC_BAD_ARGUMENT;
    const int status = oc_lock_weights(context);
    if (status != OC_OK) return status;
    const uint64_t *generator = oc_random_state(context);
    const uint64_t seed = generator ? generator[0] : 0;
    for (int index = 0; index < context->program->state_count; index++) {
        const oc_state *state = &context->program->states[index];
        char *value = context->blocks[OC_STATE] + state->offset;
        if (state->initial < 0) memset(value, 0, state->bytes);
        else memcpy(value, context->blocks[OC_WEIGHTS] + state->initial, state->bytes);
    }
    oc_seed(context, seed);
    if (context->extension) context->reset_extension(context->extension, false);
    context->running = false;
    return oc_unlock_weights(context, true, OC_OK);
}

/* Takes the weights, the pool and the floating-point mode for a run. If this succeeds, oc_end_run must follow. */
OC_FUNCTION int oc_begin_run(oc_context *context) {
    if (context->running && context->program->state_count > 0)
        return oc_refuse(context, OC_BAD_ARGUMENT,
                         "a fork came during a run and left the state half written; reset it");
    const int status = oc_lock_weights(context);
    if (status != OC_OK) return status;
    context->running = true;
    context->frame.fault = 0;
    context->has_pool = context->pool && oc_pool_claim(context->pool);
    context->frame.threads = context->has_pool ? context->pool->threads : 1;
    context->host_mode = oc_enter_run_float_mode();
    return OC_OK;
}

OC_FUNCTION int oc_end_run(oc_context *context, int status) {
    oc_swap_float_mode(context->host_mode);
    if (context->has_pool) oc_pool_unclaim(context->pool);
    context->running = false;
    return oc_unlock_weights(context, true, status);
}

/* A job, with the floating-point mode in which its tasks must run. */
typedef struct {
    oc_task *task;
    const void *job;
    oc_float_mode mode;
} oc_job_in_mode;

/* Workers rest in the default mode, since they may serve other contexts, and a host may change its own between runs. */
OC_FUNCTION void oc_task_in_mode(oc_frame *frame, const void *job, int64_t task, float *scratch) {
    const oc_job_in_mode *wrapped = job;
    const oc_float_mode previous = oc_swap_float_mode(wrapped->mode);
    wrapped->task(frame, wrapped->job, task, scratch);
    oc_swap_float_mode(previous);
}

/* This is the frame's `run`. It uses the pool if the job is to be shared, and otherwise the calling thread. */
OC_FUNCTION void oc_run_tasks(oc_frame *frame, oc_task *task, const void *job, int64_t count, bool shared) {
    oc_context *context = (oc_context *)frame;
    if (shared && count > 1 && frame->threads > 1) {
        const oc_job_in_mode wrapped = {task, job, oc_run_float_mode(context->host_mode)};
        if (wrapped.mode != OC_DEFAULT_FLOAT_MODE) {
            task = oc_task_in_mode;
            job = &wrapped;
        }
        oc_pool_run(context->pool, frame, task, job, count, context->scratch);
        return;
    }
    for (int64_t index = 0; index < count; index++) task(frame, job, index, (float *)context->scratch.start);
}

#endif
