/* Finds memory for the buffers whose size depends on the data, and so is known only in the middle of a run.
 *
 * Such buffers share data-dependent slots, as the others share the arena. A slot grows just before the step that fills
 * it, when nothing in it is alive, and on the heap it never shrinks. The last slot is scratch. */
#ifndef OC_DATA_DEPENDENT_H
#define OC_DATA_DEPENDENT_H

#include "context.h"

/* Returns the table of the slots' addresses. */
OC_INLINE char **oc_data_dependent_blocks(const oc_context *context) {
    return context->blocks + OC_FIRST_IO_BLOCK + context->program->max_io_count + context->program->slot_count;
}

/* Grows a slot in the caller's memory. The slots lie in order after the scratch, so those after this one move up. */
OC_FUNCTION bool oc_grow_in_place(oc_context *context, int slot, double bytes) {
    const int slot_count = context->program->data_dependent_count;
    double *slot_bytes = context->data_dependent_bytes;
    double slot_end = (double)context->arranged_bytes;
    double later_bytes = 0;
    for (int index = 0; index < slot_count; index++) {
        if (index <= slot) slot_end += slot_bytes[index];
        else later_bytes += slot_bytes[index];
    }
    const double new_end = slot_end + (bytes - slot_bytes[slot]);
    if (new_end + later_bytes > (double)context->memory_bytes) return false;
    memmove(context->memory + (size_t)new_end, context->memory + (size_t)slot_end, (size_t)later_bytes);
    slot_bytes[slot] = bytes;
    char *start = context->memory + context->arranged_bytes;
    for (int index = 0; index < slot_count; index++) {
        oc_data_dependent_blocks(context)[index] = start;
        start += (size_t)slot_bytes[index];
    }
    return true;
}

OC_FUNCTION bool oc_grow_on_heap(oc_context *context, int slot, double bytes) {
    char *memory = bytes < (double)(SIZE_MAX / 2) ? oc_allocate((size_t)bytes) : NULL;
    if (!memory) return false;
    oc_release(oc_data_dependent_blocks(context)[slot]);
    oc_data_dependent_blocks(context)[slot] = memory;
    context->data_dependent_bytes[slot] = bytes;
    return true;
}

/* Makes a slot hold at least `needed` bytes. Even an empty buffer gets a cache line, so that its address is valid. */
OC_FUNCTION int oc_reserve_slot(oc_context *context, int slot, double needed) {
    const double bytes = oc_aligned(needed > 1 ? needed : 1);
    if (bytes <= context->data_dependent_bytes[slot]) return OC_OK;
    const bool has_grown =
        context->on_heap ? oc_grow_on_heap(context, slot, bytes) : oc_grow_in_place(context, slot, bytes);
    if (has_grown) return OC_OK;
    return oc_refuse(context, OC_OUT_OF_MEMORY,
                     "a size that the inputs' values decide needs %.0f bytes, which cannot be had; %s", bytes,
                     context->on_heap ? "check the inputs" : "give the context more memory");
}

/* Reserves memory for one step's result and scratch. A step whose result `is_empty` must not be run. */
OC_FUNCTION int oc_reserve_for_step(oc_context *context, const oc_entry *entry, int step, bool *is_empty) {
    enum { RESULT, THREAD_SCRATCH };
    double bytes[] = {[RESULT] = 1, [THREAD_SCRATCH] = 0};
    const int slot = entry->room(context->frame.sizes, step, bytes);
    const int scratch_slot = context->program->data_dependent_count - 1;
    int status = slot < 0 ? OC_OK : oc_reserve_slot(context, slot, bytes[RESULT]);
    *is_empty = bytes[RESULT] <= 0;
    if (status != OC_OK || *is_empty || bytes[THREAD_SCRATCH] <= (double)context->scratch.stride) return status;
    const double stride = oc_aligned(bytes[THREAD_SCRATCH]);
    status = oc_reserve_slot(context, scratch_slot, stride * context->threads);
    if (status == OC_OK)
        context->scratch = (oc_scratch){oc_data_dependent_blocks(context)[scratch_slot], (size_t)stride};
    return status;
}

/* Returns whether `buffer` lies in a data-dependent slot, as an output that the context owns does. */
OC_FUNCTION bool oc_is_in_data_dependent_slot(const oc_context *context, const void *buffer) {
    for (int slot = 0; slot < context->program->data_dependent_count; slot++) {
        const uintptr_t offset = (uintptr_t)buffer - (uintptr_t)oc_data_dependent_blocks(context)[slot];
        if ((double)offset < context->data_dependent_bytes[slot]) return true;
    }
    return false;
}

#endif
