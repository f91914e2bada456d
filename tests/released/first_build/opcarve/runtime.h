/* A context: weights, memory and threads for one caller, and the loop that runs a program's steps. */
#ifndef OC_RUNTIME_H
#define OC_RUNTIME_H

#include <inttypes.h>
#include <stdarg.h>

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
    double *slot_bytes;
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
    double *bytes = context->slot_bytes, total = (double)program->arena_bytes;
    program->measure(context->frame.sizes, bytes);
    for (int slot = 0; slot <= program->slot_count; slot++) {
        if (bytes[slot] < 0) bytes[slot] = 0;
        total += (bytes[slot] + OC_ALIGNMENT) * (slot < program->slot_count ? 1 : context->pool.threads);
    }
    if (total > (double)context->memory_bytes) {
        char *memory = total < (double)(SIZE_MAX / 2) ? oc_allocate((size_t)total) : NULL;
        if (!memory) return oc_refuse(context, OC_OUT_OF_MEMORY, "cannot allocate %.0f bytes; use smaller sizes", total);
        oc_release(context->memory);
        context->memory = memory;
        context->memory_bytes = (size_t)total;
    }
    context->blocks[OC_ARENA] = context->memory;
    char *next = context->memory + program->arena_bytes;
    for (int slot = 0; slot < program->slot_count; slot++) {
        context->blocks[OC_PORTS + program->port_count + slot] = next;
        next += oc_round_up((size_t)bytes[slot], OC_ALIGNMENT);
    }
    context->pool.scratch = next;
    context->pool.scratch_bytes = oc_round_up((size_t)bytes[program->slot_count], OC_ALIGNMENT);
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
    free(context->slot_bytes);
    oc_release(context->memory);
    free(context->frame.buffers);
    free(context->frame.sizes);
    free(context);
}

OC_FUNCTION void oc_run_tasks(oc_frame *frame, oc_task *task, const void *job, int64_t count, bool shared) {
    oc_pool_run(&((oc_context *)frame)->pool, frame, task, job, count, shared);
}

OC_FUNCTION int oc_prepare(oc_context *context, const void *weights, int threads) {
    const oc_program *program = context->program;
    context->blocks = calloc((size_t)(OC_PORTS + program->port_count + program->slot_count), sizeof(char *));
    context->slot_bytes = calloc((size_t)program->slot_count + 1, sizeof(double));
    context->frame.buffers = calloc((size_t)program->most_places + 1, sizeof(void *));
    context->frame.sizes = calloc((size_t)program->size_count + 1, sizeof(int64_t));
    if (!context->blocks || !context->slot_bytes || !context->frame.buffers || !context->frame.sizes)
        return OC_OUT_OF_MEMORY;
    context->blocks[OC_WEIGHTS] = (char *)weights;
    context->blocks[OC_STATE] = oc_allocate(program->state_bytes);
    if (!context->blocks[OC_STATE] || !oc_pool_start(&context->pool, threads ? threads : oc_usable_cores()))
        return OC_OUT_OF_MEMORY;
    context->frame.threads = context->pool.threads;
    context->frame.has_vnni = oc_cpu_has_vnni();
    context->frame.run = oc_run_tasks;
    for (int each = 0; each < program->axis_count; each++) {
        const oc_axis *axis = &program->axes[each];
        context->frame.sizes[axis->slot] = (axis->example - axis->offset) / axis->scale;
    }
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

OC_FUNCTION int oc_set_size(oc_context *context, const char *name, int64_t length) {
    if (!context || !name) return OC_BAD_ARGUMENT;
    for (int each = 0; each < context->program->axis_count; each++) {
        const oc_axis *axis = &context->program->axes[each];
        if (strcmp(axis->name, name) != 0) continue;
        if (length < axis->low || length > axis->high || (length - axis->offset) % axis->scale != 0)
            return oc_refuse(context, OC_BAD_SIZE,
                             "%s is %" PRId64 ", but the build takes %" PRId64 " to %" PRId64 " in steps of %" PRId64
                             "; build it again with a wider --dynamic",
                             name, length, axis->low, axis->high, axis->scale);
        int64_t *size = &context->frame.sizes[axis->slot], before = *size;
        *size = (length - axis->offset) / axis->scale;
        int status = oc_arrange(context);
        if (status != OC_OK) *size = before;
        return status;
    }
    return oc_refuse(context, OC_BAD_ARGUMENT, "%s is not a dynamic axis; the model's header lists them", name);
}

OC_FUNCTION int oc_output_shape(oc_context *context, const char *name, int64_t *shape, int *rank) {
    if (!context || !name) return OC_BAD_ARGUMENT;
    const oc_program *program = context->program;
    for (int port = program->input_count; port < program->port_count; port++) {
        if (strcmp(program->ports[port].name, name) != 0) continue;
        if (shape) program->shape(context->frame.sizes, port, shape);
        if (rank) *rank = program->ports[port].rank;
        return OC_OK;
    }
    return oc_refuse(context, OC_BAD_ARGUMENT, "%s is not an output; the model's header lists them", name);
}

/* A message holds its offending value, if it has one, where it has a byte of 1. */
OC_FUNCTION int oc_report_fault(oc_context *context, const char *message) {
    const char *mark = strchr(message, 1);
    context->frame.fault = 0;
    if (!mark) return oc_refuse(context, OC_BAD_VALUE, "%s", message);
    return oc_refuse(context, OC_BAD_VALUE, "%.*s%" PRId64 "%s", (int)(mark - message), message,
                     context->frame.fault_value, mark + 1);
}

OC_FUNCTION int oc_run(oc_context *context, void *const *ports) {
    if (!context || !ports) return OC_BAD_ARGUMENT;
    const oc_program *program = context->program;
    oc_frame *frame = &context->frame;
    context->error[0] = 0;
    for (int port = 0; port < program->port_count; port++) {
        if (!ports[port] && !program->ports[port].empty)
            return oc_refuse(context, OC_BAD_ARGUMENT, "the buffer %s is null", program->ports[port].name);
        context->blocks[OC_PORTS + port] = ports[port];
    }
    for (int number = 0; number < program->step_count; number++) {
        const oc_step *step = &program->steps[number];
        for (int each = 0; each < step->places; each++) {
            oc_place place = program->places[step->first_place + (uint32_t)each];
            frame->buffers[each] = context->blocks[place.block] + (size_t)place.offset * OC_ALIGNMENT;
        }
        if (step->kernel == OC_JUMP) {
            if (step->places == 0 || !*(const bool *)frame->buffers[0]) number = (int)step->detail - 1;
            continue;
        }
        program->kernels[step->kernel](frame);
        if (frame->fault) return oc_report_fault(context, program->faults[step->detail + (uint32_t)frame->fault - 1]);
        if (context->observer) context->observer(context->observer_data, number, frame->buffers);
    }
    return OC_OK;
}

#endif
