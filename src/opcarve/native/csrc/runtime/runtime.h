/* A context's life: starting one on the caller's memory or on the heap, sharing its threads, and closing it.
 *
 * A context's memory holds, in this order: the oc_context, its tables, the model's state, the arena, and each thread's
 * scratch. On the heap the last two are a block of their own, which grows with the sizes. The late slots
 * come last, or on the heap are a block each. */
#ifndef OC_RUNTIME_H
#define OC_RUNTIME_H

#include "cpu.h"
#include "data_dependent.h"

enum { OC_MOST_THREADS = 1024 };

/* The same on every machine, so that a model's header can state its need as one number. */
enum { OC_CONTEXT_BYTES = 768, OC_TABLE_ITEM_BYTES = 8 };
_Static_assert(sizeof(oc_context) <= OC_CONTEXT_BYTES, "a context must fit in its share of the memory");

/* `programs` holds one model compiled for several CPUs, the best first, and ends with null. */
OC_FUNCTION const oc_program *oc_choose_program(const oc_program *const *programs, int highest_level) {
    const int level = oc_cpu_level();
    while (*programs && ((*programs)->cpu_level > level || (*programs)->cpu_level > highest_level)) programs++;
    return *programs;
}

OC_INLINE bool oc_is_thread_count(int threads) { return threads >= 0 && threads <= OC_MOST_THREADS; }
OC_INLINE bool oc_is_aligned(const void *memory) { return memory && (uintptr_t)memory % OC_ALIGNMENT == 0; }

/* Where each part starts, in bytes from the context. */
typedef struct {
    size_t sizes, stated_lengths, slot_starts, blocks, buffers, state, arena;
} oc_parts;

OC_FUNCTION oc_parts oc_parts_of(const oc_program *program) {
    oc_parts parts = {.sizes = OC_CONTEXT_BYTES};
    parts.stated_lengths = parts.sizes + OC_TABLE_ITEM_BYTES * (size_t)program->size_count;
    parts.slot_starts = parts.stated_lengths + OC_TABLE_ITEM_BYTES * (size_t)program->size_count;
    const int slots = program->slot_count + (OC_SIZES_FROM_DATA ? program->data_dependent_count : 0);
    parts.blocks = parts.slot_starts + OC_TABLE_ITEM_BYTES * ((size_t)slots + 1);
    parts.buffers = parts.blocks + OC_TABLE_ITEM_BYTES * (size_t)(OC_FIRST_IO_BLOCK + program->max_io_count + slots);
    parts.state = oc_round_up(parts.buffers + OC_TABLE_ITEM_BYTES * (size_t)program->max_places, OC_ALIGNMENT);
    parts.arena = parts.state + (size_t)program->state_bytes;
    return parts;
}

/* What oc_init needs to start at the example sizes, and then to take `lengths`, one for each axis of each entry.
 * 0 if it would refuse them. */
OC_FUNCTION size_t oc_memory_bytes(const oc_program *program, int threads, const int64_t *lengths) {
    if (!program || !oc_is_thread_count(threads)) return 0;
    if (threads == 0) threads = oc_usable_cores();
    int64_t sizes[program->size_count + 1];
    double starts[program->slot_count + 1];
    oc_example_sizes(program, sizes);
    const double at_first = oc_total_bytes(oc_lay_out(program, sizes, starts), threads);
    for (const oc_entry *entry = program->entries; lengths && entry < program->entries + program->entry_count; entry++) {
        for (const oc_axis *axis = entry->axes; axis < entry->axes + entry->axis_count; axis++, lengths++) {
            if (!oc_axis_takes(axis, *lengths)) return 0;
            sizes[entry->first_size + axis->slot] = (*lengths - axis->offset) / axis->scale;
        }
    }
    const double later = oc_total_bytes(oc_lay_out(program, sizes, starts), threads), most = later > at_first ? later : at_first;
    return most < (double)(SIZE_MAX / 2) ? oc_parts_of(program).arena + (size_t)most : 0;
}

typedef struct {
    int threads;
    bool check_weights; /* Against their checksum. Their header and length are always checked. */
} oc_options;

/* With `on_heap`, `memory` ends where the arena would start. A failure leaves nothing of ours to release. */
OC_FUNCTION int oc_init(oc_context **started, const oc_program *program, char *memory, size_t bytes, bool on_heap,
                        const void *weights, size_t weight_bytes, oc_options options) {
    *started = NULL;
    if (!oc_is_aligned(memory) || !oc_is_aligned(weights) || !oc_is_thread_count(options.threads))
        return OC_BAD_ARGUMENT;
    if (!program) return OC_UNSUPPORTED_CPU;
    int status = oc_check_weights(program, weights, weight_bytes);
    if (status != OC_OK) return status;
    const oc_parts parts = oc_parts_of(program);
    if (bytes < parts.arena) return OC_OUT_OF_MEMORY;

    oc_context *context = memset(memory, 0, parts.state);
    context->program = program;
    context->sizes = (int64_t *)(memory + parts.sizes);
    context->stated_lengths = (int64_t *)(memory + parts.stated_lengths);
    for (int axis = 0; OC_HAS_TIED_AXES && axis < program->size_count; axis++)
        context->stated_lengths[axis] = OC_NOT_STATED;
    context->slot_starts = (double *)(memory + parts.slot_starts);
    if (OC_SIZES_FROM_DATA) context->late_bytes = context->slot_starts + program->slot_count + 1;
    context->blocks = (char **)(memory + parts.blocks);
    context->blocks[OC_WEIGHTS] = (char *)weights;
    context->blocks[OC_STATE] = memory + parts.state;
    context->frame.buffers = (void **)(memory + parts.buffers);
    context->frame.features = oc_cpu_features();
    context->frame.run = oc_run_tasks;
    context->on_heap = on_heap;
    context->memory = on_heap ? NULL : memory + parts.arena;
    context->memory_bytes = bytes - parts.arena;
    context->threads = options.threads ? options.threads : oc_usable_cores();
    oc_example_sizes(program, context->sizes);
    status = oc_arrange(context);
    if (status != OC_OK) return status;
    oc_seed(context, 0);
    oc_reset(context);
    if (context->threads > 1) context->pool = oc_pool_create(context->threads);
    if (options.check_weights && !oc_checksum_matches(weights, weight_bytes, context->pool)) {
        oc_pool_release(context->pool);
        if (on_heap) oc_release(context->memory);
        return OC_WEIGHTS_DAMAGED;
    }
    *started = context;
    return OC_OK;
}

/* The weights stay the caller's. */
OC_FUNCTION int oc_open_memory(oc_context **opened, const oc_program *program, const void *weights, size_t weight_bytes,
                               oc_options options) {
    *opened = NULL;
    const size_t bytes = program ? oc_parts_of(program).arena : 0;
    char *memory = oc_allocate(bytes);
    if (!memory) return OC_OUT_OF_MEMORY;
    const int status = oc_init(opened, program, memory, bytes, true, weights, weight_bytes, options);
    if (status != OC_OK) oc_release(memory);
    return status;
}

OC_FUNCTION int oc_open(oc_context **opened, const oc_program *program, const char *path, oc_options options) {
    *opened = NULL;
    if (!path || !oc_is_thread_count(options.threads)) return OC_BAD_ARGUMENT;
    if (!program) return OC_UNSUPPORTED_CPU;
    oc_file file = {0};
    int status = oc_file_open(&file, path);
    if (status == OC_OK) status = oc_open_memory(opened, program, file.bytes, file.stamp.length, options);
    oc_file_let_go(&file); /* The first run sees any change. */
    if (status == OC_OK) (*opened)->file = file;
    else oc_file_close(&file);
    return status;
}

/* Null leaves the context with the calling thread alone. */
OC_FUNCTION int oc_use_pool(oc_context *context, oc_pool *pool) {
    if (!context) return OC_BAD_ARGUMENT;
    if (pool && pool->version != OC_POOL_VERSION)
        return oc_refuse(context, OC_BAD_ARGUMENT, "the pool is from another release; build both models with one");
    const int before = context->threads;
    context->threads = pool ? pool->wanted : 1;
    const int status = oc_arrange(context);
    if (status != OC_OK) {
        context->threads = before;
        return status;
    }
    if (pool) pool->contexts++;
    oc_pool_release(context->pool);
    context->pool = pool;
    return OC_OK;
}

OC_FUNCTION void oc_close(oc_context *context) {
    if (!context) return;
    oc_pool_release(context->pool);
    if (!context->on_heap) return;
    oc_file_close(&context->file);
    for (int slot = 0; OC_SIZES_FROM_DATA && slot < context->program->data_dependent_count; slot++) oc_release(oc_late_blocks(context)[slot]);
    oc_release(context->memory);
    oc_release(context);
}

#endif
