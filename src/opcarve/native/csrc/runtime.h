/* A context's life: weights, memory and threads for one caller. */
#ifndef OC_RUNTIME_H
#define OC_RUNTIME_H

#include <stdarg.h>

#include "arena.h"
#include "cpu.h"
#include "pool.h"
#include "weights.h"

enum { OC_MOST_THREADS = 1024 };

typedef void oc_observer(void *user, int step, void *const *buffers);

typedef struct {
    oc_frame frame; /* First, so that a frame leads back to its context. */
    const oc_program *program;
    oc_pool pool;
    char **blocks;
    bool mapped; /* Otherwise the weights are the caller's. */
    int64_t *sizes; /* Of all entries. The frame points to those of the one that runs. */
    double *slot_starts;
    char *memory;
    size_t memory_bytes;
    oc_observer *observer;
    void *observer_data;
    char error[512];
} oc_context;

OC_FUNCTION __attribute__((format(printf, 3, 4))) int oc_refuse(oc_context *context, int status, const char *format, ...) {
    va_list values;
    va_start(values, format);
    vsnprintf(context->error, sizeof context->error, format, values);
    va_end(values);
    return status;
}

/* Lay out the arena, the dynamic slots and each thread's scratch for the present sizes. Memory only grows. */
OC_FUNCTION int oc_arrange(oc_context *context) {
    const oc_program *program = context->program;
    const oc_needs needs = oc_lay_out(program, context->sizes, context->slot_starts);
    const double total = needs.arena + needs.scratch * context->pool.threads + OC_ALIGNMENT; /* Never nothing. */
    if (total > (double)context->memory_bytes) {
        char *memory = total < (double)(SIZE_MAX / 2) ? oc_allocate((size_t)total) : NULL;
        if (!memory) return oc_refuse(context, OC_OUT_OF_MEMORY, "cannot allocate %.0f bytes; use smaller sizes", total);
        oc_release(context->memory);
        context->memory = memory;
        context->memory_bytes = (size_t)total;
    }
    context->blocks[OC_ARENA] = context->memory;
    for (int slot = 0; slot < program->slot_count; slot++)
        context->blocks[OC_PORTS + program->most_ports + slot] = context->memory + (size_t)context->slot_starts[slot];
    context->pool.scratch = context->memory + (size_t)needs.arena;
    context->pool.scratch_bytes = (size_t)needs.scratch;
    return OC_OK;
}

OC_FUNCTION int oc_reset(oc_context *context) {
    if (!context) return OC_BAD_ARGUMENT;
    for (int each = 0; each < context->program->state_count; each++) {
        const oc_state *state = &context->program->states[each];
        char *place = context->blocks[OC_STATE] + state->offset;
        if (state->initial < 0) memset(place, 0, state->bytes);
        else memcpy(place, context->blocks[OC_WEIGHTS] + state->initial, state->bytes);
    }
    return OC_OK;
}

OC_FUNCTION void oc_close(oc_context *context) {
    if (!context) return;
    oc_pool_stop(&context->pool);
    if (context->mapped) oc_unmap(context->blocks[OC_WEIGHTS], (size_t)context->program->weight_bytes);
    if (context->blocks) oc_release(context->blocks[OC_STATE]);
    free(context->blocks);
    free(context->slot_starts);
    oc_release(context->memory);
    free(context->frame.buffers);
    free(context->sizes);
    free(context);
}

OC_FUNCTION void oc_run_tasks(oc_frame *frame, oc_task *task, const void *job, int64_t count, bool shared) {
    oc_pool_run(&((oc_context *)frame)->pool, frame, task, job, count, shared);
}

OC_FUNCTION int oc_prepare(oc_context *context, const void *weights, int threads) {
    const oc_program *program = context->program;
    context->blocks = calloc((size_t)(OC_PORTS + program->most_ports + program->slot_count), sizeof(char *));
    context->slot_starts = calloc((size_t)program->slot_count + 1, sizeof(double));
    context->frame.buffers = calloc((size_t)program->most_places + 1, sizeof(void *));
    context->sizes = calloc((size_t)program->size_count + 1, sizeof(int64_t));
    if (!context->blocks || !context->slot_starts || !context->frame.buffers || !context->sizes)
        return OC_OUT_OF_MEMORY;
    context->blocks[OC_WEIGHTS] = (char *)weights;
    context->blocks[OC_STATE] = oc_allocate(program->state_bytes);
    if (!context->blocks[OC_STATE] || !oc_pool_start(&context->pool, threads ? threads : oc_usable_cores()))
        return OC_OUT_OF_MEMORY;
    context->frame.threads = context->pool.threads;
    context->frame.has_vnni = oc_cpu_has_vnni();
    context->frame.run = oc_run_tasks;
    oc_example_sizes(program, context->sizes);
    oc_reset(context);
    return oc_arrange(context);
}

/* `programs` holds one model compiled for several CPUs, the best first, and ends with null. */
OC_FUNCTION const oc_program *oc_choose(const oc_program *const *programs, int highest_level) {
    const int level = oc_cpu_level();
    while (*programs && ((*programs)->cpu_level > level || (*programs)->cpu_level > highest_level)) programs++;
    return *programs;
}

OC_FUNCTION int oc_open_memory(oc_context **opened, const oc_program *program, const void *weights, size_t bytes, int threads) {
    *opened = NULL;
    if (!weights || (uintptr_t)weights % OC_ALIGNMENT || threads < 0 || threads > OC_MOST_THREADS) return OC_BAD_ARGUMENT;
    if (!program) return OC_UNSUPPORTED_CPU;
    int status = oc_check_weights(program, weights, bytes);
    if (status != OC_OK) return status;
    oc_context *context = calloc(1, sizeof *context);
    if (!context) return OC_OUT_OF_MEMORY;
    context->program = program;
    status = oc_prepare(context, weights, threads);
    if (status == OC_OK) *opened = context;
    else oc_close(context);
    return status;
}

/* The file is mapped, so contexts and processes share it. */
OC_FUNCTION int oc_open(oc_context **opened, const oc_program *program, const char *path, int threads) {
    *opened = NULL;
    if (!path || threads < 0 || threads > OC_MOST_THREADS) return OC_BAD_ARGUMENT;
    if (!program) return OC_UNSUPPORTED_CPU;
    const void *weights = NULL;
    size_t bytes = 0;
    int status = oc_map(path, &weights, &bytes);
    if (status != OC_OK) return status;
    status = oc_open_memory(opened, program, weights, bytes, threads);
    if (status == OC_OK) (*opened)->mapped = true;
    else oc_unmap(weights, bytes);
    return status;
}

#endif
