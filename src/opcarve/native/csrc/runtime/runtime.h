/* Opens a context in the caller's memory or on the heap, shares its threads, and closes it.
 *
 * A context's memory holds, in this order: the oc_context, its tables, the model's state, the arena, and each
 * thread's scratch. On the heap the last two are a block of their own, which grows with the sizes. The
 * data-dependent slots come last, or on the heap are a block each. */
#ifndef OC_RUNTIME_H
#define OC_RUNTIME_H

#include "cpu.h"
#include "data_dependent.h"

enum { OC_MAX_THREADS = 1024 };

/* These are the same on every machine, so that a model's header can state its need as one number. */
enum { OC_CONTEXT_BYTES = 768, OC_TABLE_ITEM_BYTES = 8 };
_Static_assert(sizeof(oc_context) <= OC_CONTEXT_BYTES, "a context must fit in its share of the memory");

/* Returns the best program that this CPU can run, or null. `programs` holds one model compiled for several ISA
 * levels, the highest first, and ends with null. */
OC_FUNCTION const oc_program *oc_choose_program(const oc_program *const *programs, int max_isa_level) {
    const int isa_level = oc_cpu_level();
    while (*programs && ((*programs)->cpu_level > isa_level || (*programs)->cpu_level > max_isa_level)) programs++;
    return *programs;
}

OC_INLINE bool oc_is_thread_count(int threads) { return threads >= 0 && threads <= OC_MAX_THREADS; }
OC_INLINE bool oc_is_aligned(const void *memory) { return memory && (uintptr_t)memory % OC_ALIGNMENT == 0; }

/* The offset of each part of a context's memory, in bytes. */
typedef struct {
    size_t sizes, set_lengths, slot_starts, blocks, buffers, state, arena;
} oc_context_layout;

OC_FUNCTION oc_context_layout oc_lay_out_context(const oc_program *program) {
    oc_context_layout layout = {.sizes = OC_CONTEXT_BYTES};
    layout.set_lengths = layout.sizes + OC_TABLE_ITEM_BYTES * (size_t)program->size_count;
    layout.slot_starts = layout.set_lengths + OC_TABLE_ITEM_BYTES * (size_t)program->size_count;
    const int slots = program->slot_count + (OC_SIZES_FROM_DATA ? program->data_dependent_count : 0);
    layout.blocks = layout.slot_starts + OC_TABLE_ITEM_BYTES * ((size_t)slots + 1);
    layout.buffers = layout.blocks + OC_TABLE_ITEM_BYTES * (size_t)(OC_FIRST_IO_BLOCK + program->max_io_count + slots);
    layout.state = oc_round_up(layout.buffers + OC_TABLE_ITEM_BYTES * (size_t)program->max_places, OC_ALIGNMENT);
    layout.arena = layout.state + (size_t)program->state_bytes;
    return layout;
}

/* Returns the memory that oc_init needs to start at the example sizes and then take `lengths`, which has one length
 * for each axis of each entry. Returns 0 if a context would refuse those lengths. */
OC_FUNCTION size_t oc_memory_bytes(const oc_program *program, int threads, const int64_t *lengths) {
    if (!program || !oc_is_thread_count(threads)) return 0;
    if (threads == 0) threads = oc_usable_cores();
    int64_t sizes[program->size_count + 1];
    double starts[program->slot_count + 1];
    oc_example_sizes(program, sizes);
    const double example_bytes = oc_total_bytes(oc_lay_out_arena(program, sizes, starts), threads);
    for (const oc_entry *entry = program->entries; lengths && entry < program->entries + program->entry_count;
         entry++) {
        for (const oc_axis *axis = entry->axes; axis < entry->axes + entry->axis_count; axis++, lengths++) {
            if (!oc_axis_accepts(axis, *lengths)) return 0;
            sizes[entry->first_size + axis->slot] = (*lengths - axis->offset) / axis->scale;
        }
    }
    const double requested_bytes = oc_total_bytes(oc_lay_out_arena(program, sizes, starts), threads);
    const double needed = requested_bytes > example_bytes ? requested_bytes : example_bytes;
    return needed < (double)(SIZE_MAX / 2) ? oc_lay_out_context(program).arena + (size_t)needed : 0;
}

typedef struct {
    int threads;
    bool check_weights; /* Whether to verify their checksum. Their header and length are always checked. */
} oc_options;

/* Builds a context in `memory`. With `on_heap`, that memory ends where the arena would start, and the arena is
 * allocated. After a failure there is nothing to release. */
OC_FUNCTION int oc_init(oc_context **result, const oc_program *program, char *memory, size_t bytes, bool on_heap,
                        const void *weights, size_t weight_bytes, oc_options options) {
    *result = NULL;
    if (!oc_is_aligned(memory) || !oc_is_aligned(weights) || !oc_is_thread_count(options.threads))
        return OC_BAD_ARGUMENT;
    if (!program) return OC_UNSUPPORTED_CPU;
    int status = oc_check_weights(program, weights, weight_bytes);
    if (status != OC_OK) return status;
    const oc_context_layout layout = oc_lay_out_context(program);
    if (bytes < layout.arena) return OC_OUT_OF_MEMORY;

    oc_context *context = memset(memory, 0, layout.state);
    context->program = program;
    context->checksum = (uint32_t)oc_stored_checksum(weights);
    context->sizes = (int64_t *)(memory + layout.sizes);
    context->set_lengths = (int64_t *)(memory + layout.set_lengths);
    for (int axis = 0; OC_HAS_TIED_AXES && axis < program->size_count; axis++)
        context->set_lengths[axis] = OC_LENGTH_NOT_SET;
    context->slot_starts = (double *)(memory + layout.slot_starts);
    if (OC_SIZES_FROM_DATA) context->data_dependent_bytes = context->slot_starts + program->slot_count + 1;
    context->blocks = (char **)(memory + layout.blocks);
    context->blocks[OC_WEIGHTS] = (char *)weights;
    context->blocks[OC_STATE] = memory + layout.state;
    context->frame.buffers = (void **)(memory + layout.buffers);
    context->frame.features = oc_cpu_features();
    context->frame.run = oc_run_tasks;
    context->on_heap = on_heap;
    context->memory = on_heap ? NULL : memory + layout.arena;
    context->memory_bytes = bytes - layout.arena;
    context->threads = options.threads ? options.threads : oc_usable_cores();
    oc_example_sizes(program, context->sizes);
    status = oc_arrange_memory(context);
    if (status != OC_OK) return status;
    oc_seed(context, 0);
    oc_reset(context);
    if (context->threads > 1) context->pool = oc_pool_create(context->threads);
    if (options.check_weights && !oc_checksum_matches(weights, weight_bytes, context->pool)) {
        oc_pool_release(context->pool);
        if (on_heap) oc_release(context->memory);
        return OC_WEIGHTS_DAMAGED;
    }
    *result = context;
    return OC_OK;
}

/* Opens a context on the heap, over weights that stay in the caller's memory. */
OC_FUNCTION int oc_open_memory(oc_context **result, const oc_program *program, const void *weights, size_t weight_bytes,
                               oc_options options) {
    *result = NULL;
    const size_t bytes = program ? oc_lay_out_context(program).arena : 0;
    char *memory = oc_allocate(bytes);
    if (!memory) return OC_OUT_OF_MEMORY;
    const int status = oc_init(result, program, memory, bytes, true, weights, weight_bytes, options);
    if (status != OC_OK) oc_release(memory);
    return status;
}

/* Opens a context on the heap, with the weights of a file. */
OC_FUNCTION int oc_open(oc_context **result, const oc_program *program, const char *path, oc_options options) {
    *result = NULL;
    if (!path || !oc_is_thread_count(options.threads)) return OC_BAD_ARGUMENT;
    if (!program) return OC_UNSUPPORTED_CPU;
    oc_file file = {0};
    int status = oc_file_open(&file, path);
    if (status == OC_OK) status = oc_open_memory(result, program, file.bytes, file.stamp.length, options);
    oc_file_unlock(&file); /* The first run sees any change. */
    if (status == OC_OK) (*result)->file = file;
    else oc_file_close(&file);
    return status;
}

/* Makes the context run on another's pool. Null leaves it with the calling thread alone. */
OC_FUNCTION int oc_use_pool(oc_context *context, oc_pool *pool) {
    if (!context) return OC_BAD_ARGUMENT;
    if (pool && pool->version != OC_POOL_VERSION)
        return oc_refuse(context, OC_BAD_ARGUMENT, "the pool is from another release; build both models with one");
    const int previous_threads = context->threads;
    context->threads = pool ? pool->requested_threads : 1;
    const int status = oc_arrange_memory(context);
    if (status != OC_OK) {
        context->threads = previous_threads;
        return status;
    }
    if (pool) pool->references++;
    oc_pool_release(context->pool);
    context->pool = pool;
    return OC_OK;
}

OC_FUNCTION void oc_close(oc_context *context) {
    if (!context) return;
    if (context->extension) context->reset_extension(context->extension, true);
    oc_pool_release(context->pool);
    if (!context->on_heap) return;
    oc_file_close(&context->file);
    for (int slot = 0; OC_SIZES_FROM_DATA && slot < context->program->data_dependent_count; slot++)
        oc_release(oc_data_dependent_blocks(context)[slot]);
    oc_release(context->memory);
    oc_release(context);
}

#endif
