/* The runtime for a core with no operating system: fixed sizes, one thread, and only the caller's memory.
 *
 * That memory holds the context, its two tables of pointers, the model's state, the arena and the scratch. */
#ifndef OC_BARE_H
#define OC_BARE_H

#include "float_mode.h"
#include "weights.h"

typedef struct {
    oc_frame frame; /* First, so that a frame leads back to its context. */
    char **blocks;
    float *scratch;
    const char *error;
} oc_bare_context;

enum { OC_BARE_CONTEXT_BYTES = 64, OC_BARE_POINTER_BYTES = 4 };

OC_FUNCTION void oc_bare_run_tasks(oc_frame *frame, oc_task *task, const void *job, int64_t count, bool shared) {
    for (int64_t each = 0; each < count; each++) task(frame, job, each, ((oc_bare_context *)frame)->scratch);
}

OC_FUNCTION int oc_bare_refuse(oc_bare_context *context, int status, const char *message) {
    context->error = message;
    return status;
}

OC_FUNCTION int oc_bare_seed(oc_bare_context *context, const oc_program *program, uint64_t seed) {
    if (!context) return OC_BAD_ARGUMENT;
    const uint64_t generator[2] = {seed, 0};
    if (program->generator >= 0) memcpy(context->blocks[OC_STATE] + program->generator, generator, sizeof generator);
    return OC_OK;
}

OC_FUNCTION int oc_bare_reset(oc_bare_context *context, const oc_program *program) {
    if (!context) return OC_BAD_ARGUMENT;
    uint64_t seed = 0;
    if (program->generator >= 0) memcpy(&seed, context->blocks[OC_STATE] + program->generator, sizeof seed);
    for (const oc_state *state = program->states; state < program->states + program->state_count; state++) {
        char *place = context->blocks[OC_STATE] + state->offset;
        if (state->initial < 0) memset(place, 0, (size_t)state->bytes);
        else memcpy(place, context->blocks[OC_WEIGHTS] + state->initial, (size_t)state->bytes);
    }
    return oc_bare_seed(context, program, seed);
}

OC_FUNCTION bool oc_bare_checksum_matches(const char *weights, size_t bytes) {
    const size_t header = sizeof(oc_weights_header);
    return oc_stored_checksum(weights) == (uint32_t)~oc_crc_of_bytes(UINT32_MAX, weights + header, bytes - header);
}

/* `needed` is the model's NAME_MEMORY_BYTES, as emit/footprint.py adds it up. */
OC_FUNCTION int oc_bare_init(oc_bare_context **started, const oc_program *program, size_t needed, char *memory, size_t bytes,
                             const void *weights, size_t weight_bytes) {
    *started = NULL;
    if (!memory || (uintptr_t)memory % OC_ALIGNMENT || (uintptr_t)weights % OC_ALIGNMENT) return OC_BAD_ARGUMENT;
    if (bytes < needed) return OC_OUT_OF_MEMORY;
    const int status = oc_check_weights(program, weights, weight_bytes);
    if (status != OC_OK) return status;
    const size_t blocks = (size_t)(OC_FIRST_IO_BLOCK + program->max_io_count), pointers = blocks + (size_t)program->max_places;
    const size_t state = OC_BARE_CONTEXT_BYTES + (pointers * OC_BARE_POINTER_BYTES + OC_ALIGNMENT - 1) / OC_ALIGNMENT * OC_ALIGNMENT;
    size_t arena_bytes = 0;
    for (const oc_entry *entry = program->entries; entry < program->entries + program->entry_count; entry++)
        if (entry->arena_bytes > arena_bytes) arena_bytes = (size_t)entry->arena_bytes;

    oc_bare_context *context = memset(memory, 0, state);
    context->blocks = (char **)(void *)(memory + OC_BARE_CONTEXT_BYTES);
    context->blocks[OC_WEIGHTS] = (char *)(uintptr_t)weights;
    context->blocks[OC_STATE] = memory + state;
    context->blocks[OC_ARENA] = memory + state + program->state_bytes;
    context->scratch = (float *)(void *)(context->blocks[OC_ARENA] + arena_bytes);
    context->frame.buffers = (void **)(context->blocks + blocks);
    context->frame.threads = 1;
    context->frame.run = oc_bare_run_tasks;
    context->error = "";
    oc_bare_seed(context, program, 0);
    *started = context;
    return oc_bare_reset(context, program);
}

OC_FUNCTION int oc_bare_run_steps(oc_bare_context *context, const oc_program *program, const oc_entry *entry) {
    oc_frame *frame = &context->frame;
    frame->fault = 0;
    for (int number = entry->first_step; number < entry->end_step; number++) {
        const oc_step *step = &program->steps[number];
        for (uint32_t each = 0; each < step->places; each++) {
            const oc_place place = program->places[step->first_place + each];
            frame->buffers[each] = context->blocks[place.block] + (size_t)place.offset * OC_ALIGNMENT;
        }
        if (step->kernel != OC_JUMP) program->kernels[step->kernel](frame);
        else if (step->places == 0 || !*(const bool *)frame->buffers[0]) number = (int)step->detail - 1;
        if (frame->fault) return oc_bare_refuse(context, OC_BAD_VALUE, program->faults[step->detail + (uint32_t)frame->fault - 1]);
    }
    return oc_bare_refuse(context, OC_OK, "");
}

OC_SHARED int oc_bare_run(oc_bare_context *context, const oc_program *program, int entry_number, void *const *ports) {
    if (!context || !ports) return OC_BAD_ARGUMENT;
    const oc_entry *entry = &program->entries[entry_number];
    for (int port = 0; port < entry->io_count; port++) {
        if (!ports[port] && !entry->io[port].empty)
            return oc_bare_refuse(context, OC_BAD_ARGUMENT, "a buffer is null");
        context->blocks[OC_FIRST_IO_BLOCK + port] = ports[port];
    }
    const oc_float_mode host_mode = oc_enter_float_mode_of_run();
    const int status = oc_bare_run_steps(context, program, entry);
    oc_swap_float_mode(host_mode);
    return status;
}

/* A null name stands for a program's only entry. */
OC_FUNCTION int oc_bare_run_named(oc_bare_context *context, const oc_program *program, const char *name, void *const *ports) {
    if (!context) return OC_BAD_ARGUMENT;
    for (int number = 0; number < program->entry_count; number++)
        if (name ? strcmp(program->entries[number].name, name) == 0 : program->entry_count == 1)
            return oc_bare_run(context, program, number, ports);
    return oc_bare_refuse(context, OC_BAD_ARGUMENT, "name one of the build's entries");
}

#endif
