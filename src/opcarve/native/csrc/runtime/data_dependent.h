/* Memory for the buffers whose size depends on the data, which is known only in the middle of a run.
 *
 * Such buffers share late slots as others share the arena. A slot grows just before the step that fills it, when
 * nothing in it is alive, and on the heap never shrinks. The last slot is scratch. */
#ifndef OC_LATE_H
#define OC_LATE_H

#include "context.h"

OC_INLINE char **oc_late_blocks(const oc_context *context) {
    return context->blocks + OC_FIRST_IO_BLOCK + context->program->max_io_count + context->program->slot_count;
}

/* In the caller's memory the slots lie in order after the scratch, so those that follow this one move up. */
OC_FUNCTION bool oc_grow_in_place(oc_context *context, int slot, double bytes) {
    const int count = context->program->data_dependent_count;
    double before = (double)context->arranged_bytes, after = 0;
    for (int each = 0; each < count; each++) *(each <= slot ? &before : &after) += context->late_bytes[each];
    const double more = bytes - context->late_bytes[slot];
    if (before + more + after > (double)context->memory_bytes) return false;
    memmove(context->memory + (size_t)(before + more), context->memory + (size_t)before, (size_t)after);
    context->late_bytes[slot] = bytes;
    char *start = context->memory + context->arranged_bytes;
    for (int each = 0; each < count; start += (size_t)context->late_bytes[each++]) oc_late_blocks(context)[each] = start;
    return true;
}

OC_FUNCTION bool oc_grow_on_heap(oc_context *context, int slot, double bytes) {
    char *memory = bytes < (double)(SIZE_MAX / 2) ? oc_allocate((size_t)bytes) : NULL;
    if (!memory) return false;
    oc_release(oc_late_blocks(context)[slot]);
    oc_late_blocks(context)[slot] = memory;
    context->late_bytes[slot] = bytes;
    return true;
}

/* Even an empty buffer gets a line of memory, so that its address is one. */
OC_FUNCTION int oc_reserve(oc_context *context, int slot, double needed) {
    const double bytes = oc_aligned(needed > 1 ? needed : 1);
    if (bytes <= context->late_bytes[slot]) return OC_OK;
    if (context->on_heap ? oc_grow_on_heap(context, slot, bytes) : oc_grow_in_place(context, slot, bytes)) return OC_OK;
    return oc_refuse(context, OC_OUT_OF_MEMORY, "a size that the inputs' values decide needs %.0f bytes, which cannot be had; %s", bytes,
                     context->on_heap ? "check the inputs" : "give the context more memory");
}

/* Provides for one step's result and scratch. A step whose result `is_empty` is not to be run. */
OC_FUNCTION int oc_make_room(oc_context *context, const oc_entry *entry, int step, bool *is_empty) {
    double bytes[2] = {1, 0}; /* Of the result, and of one thread's scratch. */
    const int slot = entry->room(context->frame.sizes, step, bytes), scratch_slot = context->program->data_dependent_count - 1;
    int status = slot < 0 ? OC_OK : oc_reserve(context, slot, bytes[0]);
    *is_empty = bytes[0] <= 0;
    if (status != OC_OK || *is_empty || bytes[1] <= (double)context->scratch.stride) return status;
    const double stride = oc_aligned(bytes[1]);
    status = oc_reserve(context, scratch_slot, stride * context->threads);
    if (status == OC_OK) context->scratch = (oc_scratch){oc_late_blocks(context)[scratch_slot], (size_t)stride};
    return status;
}

/* Whether `buffer` lies in a late slot, as an output that the context owns does. */
OC_FUNCTION bool oc_is_late(const oc_context *context, const void *buffer) {
    for (int slot = 0; slot < context->program->data_dependent_count; slot++)
        if ((double)((uintptr_t)buffer - (uintptr_t)oc_late_blocks(context)[slot]) < context->late_bytes[slot]) return true;
    return false;
}

#endif
