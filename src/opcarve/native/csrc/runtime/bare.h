/* The whole runtime of a microcontroller: fixed sizes, one thread, and only the caller's memory.
 *
 * That memory holds the context, its two tables of pointers, the model's state, the arena and the scratch. */
#ifndef OC_BARE_H
#define OC_BARE_H

#include "float_mode.h"
#include "weights.h"

typedef struct {
    oc_frame frame; /* It comes first, so that a frame can be cast to its context. */
    char **blocks;
    float *scratch;
    const char *error;
} oc_bare_context;

enum { OC_BARE_CONTEXT_BYTES = 64, OC_BARE_POINTER_BYTES = 4 };

OC_FUNCTION void oc_bare_run_tasks(oc_frame *frame, oc_task *task, const void *job, int64_t count, bool shared) {
    for (int64_t index = 0; index < count; index++) task(frame, job, index, ((oc_bare_context *)frame)->scratch);
}

/* Records `message` as the context's last error, and returns `status`. */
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

/* Gives the model's state its initial values. The seed is kept. */
OC_FUNCTION int oc_bare_reset(oc_bare_context *context, const oc_program *program) {
    if (!context) return OC_BAD_ARGUMENT;
    uint64_t seed = 0;
    if (program->generator >= 0) memcpy(&seed, context->blocks[OC_STATE] + program->generator, sizeof seed);
    for (const oc_state *state = program->states; state < program->states + program->state_count; state++) {
        char *value = context->blocks[OC_STATE] + state->offset;
        if (state->initial < 0) memset(value, 0, (size_t)state->bytes);
        else memcpy(value, context->blocks[OC_WEIGHTS] + state->initial, (size_t)state->bytes);
    }
    return oc_bare_seed(context, program, seed);
}

OC_FUNCTION bool oc_bare_checksum_matches(const char *weights, size_t bytes) {
    const size_t header = sizeof(oc_weights_header);
    return oc_stored_checksum(weights) == (uint32_t)~oc_crc_of_bytes(UINT32_MAX, weights + header, bytes - header);
}

/* Builds a context in `memory`. `needed` is the model's NAME_MEMORY_BYTES, which emit/footprint.py adds up. */
OC_FUNCTION int oc_bare_init(oc_bare_context **result, const oc_program *program, size_t needed, char *memory,
                             size_t bytes, const void *weights, size_t weight_bytes) {
    *result = NULL;
    if (!memory || (uintptr_t)memory % OC_ALIGNMENT || (uintptr_t)weights % OC_ALIGNMENT) return OC_BAD_ARGUMENT;
    if (bytes < needed) return OC_OUT_OF_MEMORY;
    const int status = oc_check_weights(program, weights, weight_bytes);
    if (status != OC_OK) return status;
    const size_t block_count = (size_t)(OC_FIRST_IO_BLOCK + program->max_io_count);
    const size_t table_bytes = (block_count + (size_t)program->max_places) * OC_BARE_POINTER_BYTES;
    const size_t state_offset = OC_BARE_CONTEXT_BYTES + (table_bytes + OC_ALIGNMENT - 1) / OC_ALIGNMENT * OC_ALIGNMENT;
    size_t arena_bytes = 0;
    for (const oc_entry *entry = program->entries; entry < program->entries + program->entry_count; entry++)
        if (entry->arena_bytes > arena_bytes) arena_bytes = (size_t)entry->arena_bytes;

    oc_bare_context *context = memset(memory, 0, state_offset);
    context->blocks = (char **)(void *)(memory + OC_BARE_CONTEXT_BYTES);
    context->blocks[OC_WEIGHTS] = (char *)(uintptr_t)weights;
    context->blocks[OC_STATE] = memory + state_offset;
    context->blocks[OC_ARENA] = memory + state_offset + program->state_bytes;
    context->scratch = (float *)(void *)(context->blocks[OC_ARENA] + arena_bytes);
    context->frame.buffers = (void **)(context->blocks + block_count);
    context->frame.threads = 1;
    context->frame.run = oc_bare_run_tasks;
    context->error = "";
    oc_bare_seed(context, program, 0);
    *result = context;
    return oc_bare_reset(context, program);
}

OC_FUNCTION int oc_bare_run_steps(oc_bare_context *context, const oc_program *program, const oc_entry *entry) {
    oc_frame *frame = &context->frame;
    frame->fault = 0;
    for (int index = entry->first_step; index < entry->end_step; index++) {
        const oc_step *step = &program->steps[index];
        for (uint32_t buffer = 0; buffer < step->places; buffer++) {
            const oc_place place = program->places[step->first_place + buffer];
            frame->buffers[buffer] = context->blocks[place.block] + (size_t)place.offset * OC_ALIGNMENT;
        }
        if (step->kernel != OC_JUMP) program->kernels[step->kernel](frame);
        else if (step->places == 0 || !*(const bool *)frame->buffers[0]) index = (int)step->detail - 1;
        if (frame->fault)
            return oc_bare_refuse(context, OC_BAD_VALUE, program->faults[step->detail + (uint32_t)frame->fault - 1]);
    }
    return oc_bare_refuse(context, OC_OK, "");
}

/* Runs an entry on the caller's `buffers`: its inputs, and then its outputs. */
OC_SHARED int oc_bare_run(oc_bare_context *context, const oc_program *program, int entry_index, void *const *buffers) {
    if (!context || !buffers) return OC_BAD_ARGUMENT;
    const oc_entry *entry = &program->entries[entry_index];
    for (int io_index = 0; io_index < entry->io_count; io_index++) {
        if (!buffers[io_index] && !entry->io[io_index].empty)
            return oc_bare_refuse(context, OC_BAD_ARGUMENT, "a buffer is null");
        context->blocks[OC_FIRST_IO_BLOCK + io_index] = buffers[io_index];
    }
    const oc_float_mode host_mode = oc_enter_run_float_mode();
    const int status = oc_bare_run_steps(context, program, entry);
    oc_swap_float_mode(host_mode);
    return status;
}

/* Runs the entry that has this name. A null name stands for a program's only entry. */
OC_FUNCTION int oc_bare_run_named(oc_bare_context *context, const oc_program *program, const char *name,
                                  void *const *buffers) {
    if (!context) return OC_BAD_ARGUMENT;
    for (int index = 0; index < program->entry_count; index++)
        if (name ? strcmp(program->entries[index].name, name) == 0 : program->entry_count == 1)
            return oc_bare_run(context, program, index, buffers);
    return oc_bare_refuse(context, OC_BAD_ARGUMENT, "name one of the build's entries");
}

#endif
