/* Runs an entry in an open context: sets its sizes, describes its outputs, and walks its steps. */
#ifndef OC_RUN_H
#define OC_RUN_H

#include <inttypes.h>

#include "runtime.h"
#include "sanitize.h"

/* Returns the entry that `*name` starts with, as in "encode.x:1", and leaves the rest in `*name`. A program's only
 * entry need not be named. */
OC_FUNCTION const oc_entry *oc_find_entry(const oc_program *program, const char **name) {
    for (const oc_entry *entry = program->entries; entry < program->entries + program->entry_count; entry++) {
        const size_t length = strlen(entry->name);
        if (length == 0 || strncmp(entry->name, *name, length) != 0 || (*name)[length] != '.') continue;
        *name += length + 1;
        return entry;
    }
    return program->entry_count == 1 ? program->entries : NULL;
}

OC_FUNCTION int oc_refuse_length(oc_context *context, const oc_axis *axis, const char *name, int64_t length) {
    const char *remedy = "build it again with a wider --dynamic";
    if (length >= axis->low && length <= axis->high) remedy = "pad or resize it to one of those";
    return oc_refuse(context, OC_BAD_SIZE,
                     "%s is %" PRId64 ", but the build takes %" PRId64 " to %" PRId64 " in steps of %" PRId64 "; %s",
                     name, length, axis->low, axis->high, axis->scale, remedy);
}

/* Sets the length of a dynamic axis, and lays out the memory again if that changes a size. */
OC_FUNCTION int oc_set_size(oc_context *context, const char *name, int64_t length) {
    if (!context || !name) return OC_BAD_ARGUMENT;
    const char *local_name = name;
    const oc_entry *entry = oc_find_entry(context->program, &local_name);
    for (int index = 0; entry && index < entry->axis_count; index++) {
        const oc_axis *axis = &entry->axes[index];
        if (strcmp(axis->name, local_name) != 0) continue;
        if (!oc_axis_accepts(axis, length)) return oc_refuse_length(context, axis, name, length);
        int64_t *size = &context->sizes[entry->first_size + axis->slot];
        int64_t previous = *size;
        *size = (length - axis->offset) / axis->scale;
        const int status = *size == previous ? OC_OK : oc_arrange_memory(context);
        if (status != OC_OK) *size = previous;
        else if (OC_HAS_TIED_AXES) context->set_lengths[entry->first_size + index] = length;
        return status;
    }
    return oc_refuse(context, OC_BAD_ARGUMENT, "%s is not a dynamic axis; the model's header lists them", name);
}

/* Refuses a run if setting one axis has changed another from the length that the caller gave it, since that input
 * would be read past its end. Once a run has agreed with a length, any axis of that size may set the next. But a
 * length of 1 stands until it is set again: eager would broadcast that axis, so its caller has no reason to think
 * that it has grown. */
OC_FUNCTION int oc_check_tied_axes(oc_context *context, const oc_entry *entry) {
    int64_t *set_lengths = context->set_lengths + entry->first_size;
    for (int index = 0; index < entry->axis_count; index++) {
        const oc_axis *axis = &entry->axes[index];
        const int64_t length = axis->scale * context->sizes[entry->first_size + axis->slot] + axis->offset;
        if (set_lengths[index] != OC_LENGTH_NOT_SET && set_lengths[index] != length)
            return oc_refuse(context, OC_BAD_SIZE,
                             "%s was set to %" PRId64 ", and an axis that shares its size has made it %" PRId64
                             "; they must agree, so expand an axis that eager would broadcast, and set it too",
                             axis->name, set_lengths[index], length);
    }
    for (int index = 0; index < entry->axis_count; index++)
        if (set_lengths[index] != 1) set_lengths[index] = OC_LENGTH_NOT_SET;
    return OC_OK;
}

/* Returns the variant of an entry that serves the current sizes. If none does, it records why and returns null. */
OC_INLINE const oc_entry *oc_current_variant(oc_context *context, const oc_entry *entry) {
    const oc_program *program = context->program;
    if (!OC_HAS_VARIANTS) return entry;
    const int variant = oc_variant_index(program, (int)(entry - program->entries), context->sizes);
    if (variant >= 0) return &program->entries[variant];
    oc_refuse(context, OC_BAD_VALUE, "%s", program->faults[-1 - variant]);
    return NULL;
}

/* Writes an output's shape and rank. If `data` is given, it gets the address of an output that the context owns. */
OC_INLINE int oc_describe_output(oc_context *context, const char *name, const void **data, int64_t *shape, int *rank) {
    if (!context || !name) return OC_BAD_ARGUMENT;
    const char *local_name = name;
    const oc_entry *entry = oc_find_entry(context->program, &local_name);
    const int first_output = entry ? entry->input_count : 0;
    for (int io_index = first_output; entry && io_index < entry->io_count; io_index++) {
        if (strcmp(entry->io[io_index].name, local_name) != 0) continue;
        const oc_entry *variant = oc_current_variant(context, entry);
        if (!variant) return OC_BAD_VALUE;
        const int slot = OC_SIZES_FROM_DATA ? variant->io[io_index].data_dependent_slot : -1;
        if (slot >= 0 && context->finished != variant)
            return oc_refuse(context, OC_BAD_ARGUMENT,
                             "the size of %s depends on the data; ask right after a run that succeeds", name);
        if (data && slot < 0)
            return oc_refuse(context, OC_BAD_ARGUMENT, "%s is written to the caller's buffer; read it there", name);
        if (data) {
            /* An empty output may have no memory, but memcpy and its like take no null pointer. */
            const char *memory = oc_data_dependent_blocks(context)[slot];
            *data = memory ? memory : (char *)context;
        }
        if (shape) variant->shape(context->sizes + entry->first_size, io_index, shape);
        if (rank) *rank = variant->io[io_index].rank;
        return OC_OK;
    }
    return oc_refuse(context, OC_BAD_ARGUMENT, "%s is not an output; the model's header lists them", name);
}

OC_FUNCTION int oc_output_shape(oc_context *context, const char *name, int64_t *shape, int *rank) {
    return oc_describe_output(context, name, NULL, shape, rank);
}

OC_FUNCTION int oc_output(oc_context *context, const char *name, const void **data, int64_t *shape, int *rank) {
    return oc_describe_output(context, name, data, shape, rank);
}

/* Records a failed check's message. A byte of 1 in it is a placeholder for the offending value. */
OC_FUNCTION int oc_report_fault(oc_context *context, const char *message) {
    const char *placeholder = strchr(message, 1);
    if (!placeholder) return oc_refuse(context, OC_BAD_VALUE, "%s", message);
    return oc_refuse(context, OC_BAD_VALUE, "%.*s%" PRId64 "%s", (int)(placeholder - message), message,
                     context->frame.fault_value, placeholder + 1);
}

OC_FUNCTION int oc_run_steps(oc_context *context, const oc_entry *entry) {
    const oc_program *program = context->program;
    oc_frame *frame = &context->frame;
    const oc_scratch usual_scratch = context->scratch;
    frame->sizes = context->sizes + entry->first_size;
    for (int index = entry->first_step; index < entry->end_step; index++) {
        const oc_step *step = &program->steps[index];
        if (OC_SIZES_FROM_DATA && entry->room) {
            bool is_empty;
            context->scratch = usual_scratch;
            const int status = oc_reserve_for_step(context, entry, index, &is_empty);
            if (status != OC_OK) return status;
            if (is_empty) continue;
        }
        for (int buffer = 0; buffer < step->places; buffer++) {
            oc_place place = program->places[step->first_place + (uint32_t)buffer];
            if (OC_SIZES_FROM_DATA && place.block == OC_SIZE_BLOCK)
                frame->buffers[buffer] = &frame->sizes[place.offset];
            else frame->buffers[buffer] = context->blocks[place.block] + (size_t)place.offset * OC_ALIGNMENT;
        }
        if (step->kernel == OC_JUMP) {
            if (step->places == 0 || !*(const bool *)frame->buffers[0]) index = (int)step->detail - 1;
            continue;
        }
        oc_run_kernel(context, step);
        if (frame->fault) return oc_report_fault(context, program->faults[step->detail + (uint32_t)frame->fault - 1]);
        if (context->observer) context->observer(context->observer_data, index, frame->buffers);
    }
    return OC_OK;
}

/* Runs an entry on the caller's `buffers`: its inputs, and then its outputs. */
OC_SHARED int oc_run(oc_context *context, int entry_index, void *const *buffers) {
    if (!context || !buffers) return OC_BAD_ARGUMENT;
    context->error[0] = 0;
    const oc_entry *called = &context->program->entries[entry_index];
    if (OC_HAS_TIED_AXES && oc_check_tied_axes(context, called) != OC_OK) return OC_BAD_SIZE;
    const oc_entry *entry = oc_current_variant(context, called);
    if (!entry) return OC_BAD_VALUE;
    for (int io_index = 0; io_index < entry->io_count; io_index++) {
        if (OC_SIZES_FROM_DATA && entry->io[io_index].data_dependent_slot >= 0) continue;
        if (OC_SIZES_FROM_DATA && oc_is_in_data_dependent_slot(context, buffers[io_index]))
            return oc_refuse(context, OC_BAD_ARGUMENT, "the buffer %s is the context's own; pass a copy",
                             entry->io[io_index].name);
        if (!buffers[io_index] && !entry->io[io_index].empty)
            return oc_refuse(context, OC_BAD_ARGUMENT, "the buffer %s is null", entry->io[io_index].name);
        context->blocks[OC_FIRST_IO_BLOCK + io_index] = buffers[io_index];
    }
    if (OC_SIZES_FROM_DATA) oc_clear_data_dependent_slots(context);
    const oc_scratch scratch = context->scratch;
    int status = oc_begin_run(context);
    if (status == OC_OK) status = oc_end_run(context, oc_run_steps(context, entry));
    if (OC_SIZES_FROM_DATA) {
        context->scratch = scratch;
        context->finished = status == OC_OK ? entry : NULL;
    }
    return status;
}

/* Runs the entry that has this name. A null name stands for a program's only entry. */
OC_FUNCTION int oc_run_named(oc_context *context, const char *name, void *const *buffers) {
    if (!context) return OC_BAD_ARGUMENT;
    const oc_program *program = context->program;
    for (int index = 0; index < program->entry_count; index++)
        if (name ? strcmp(program->entries[index].name, name) == 0 : program->entry_count == 1)
            return oc_run(context, index, buffers);
    return oc_refuse(context, OC_BAD_ARGUMENT, "name one of the build's entries: %s", program->entry_names);
}

#endif
