/* Running an entry of a program in an open context: its sizes, its outputs' shapes, and the loop over its steps. */
#ifndef OC_RUN_H
#define OC_RUN_H

#include "runtime.h"
#include "sanitize.h"

#include <inttypes.h>

/* The entry that `*name` starts with, as in "encode.x:1", leaving the rest in `*name`. An only entry need not be named. */
OC_FUNCTION const oc_entry *oc_entry_of(const oc_program *program, const char **name) {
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

OC_FUNCTION int oc_set_size(oc_context *context, const char *name, int64_t length) {
    if (!context || !name) return OC_BAD_ARGUMENT;
    const char *own_name = name;
    const oc_entry *entry = oc_entry_of(context->program, &own_name);
    for (int number = 0; entry && number < entry->axis_count; number++) {
        const oc_axis *axis = &entry->axes[number];
        if (strcmp(axis->name, own_name) != 0) continue;
        if (!oc_axis_takes(axis, length)) return oc_refuse_length(context, axis, name, length);
        int64_t *size = &context->sizes[entry->first_size + axis->slot], before = *size;
        *size = (length - axis->offset) / axis->scale;
        const int status = *size == before ? OC_OK : oc_arrange(context);
        if (status != OC_OK) *size = before;
        else if (OC_HAS_TIED_AXES) context->stated_lengths[entry->first_size + number] = length;
        return status;
    }
    return oc_refuse(context, OC_BAD_ARGUMENT, "%s is not a dynamic axis; the model's header lists them", name);
}

/* Refuses a run if setting one axis has changed another from the length that the caller gave it, since its buffer would
 * be read past its end. Once a run has agreed with a length, any axis of that size may set the next. But a length of 1
 * stands until it is set again: eager would broadcast that axis, so its caller has no reason to think it has grown. */
OC_FUNCTION int oc_check_tied_axes(oc_context *context, const oc_entry *entry) {
    int64_t *stated = context->stated_lengths + entry->first_size;
    for (int number = 0; number < entry->axis_count; number++) {
        const oc_axis *axis = &entry->axes[number];
        const int64_t length = axis->scale * context->sizes[entry->first_size + axis->slot] + axis->offset;
        if (stated[number] != OC_NOT_STATED && stated[number] != length)
            return oc_refuse(context, OC_BAD_SIZE,
                             "%s was set to %" PRId64 ", and an axis that shares its size has made it %" PRId64
                             "; they must agree, so expand an axis that eager would broadcast, and set it too",
                             axis->name, stated[number], length);
    }
    for (int number = 0; number < entry->axis_count; number++)
        if (stated[number] != 1) stated[number] = OC_NOT_STATED;
    return OC_OK;
}

/* The variant of an entry that serves the present sizes. If none does, this is null and the context says why. */
OC_INLINE const oc_entry *oc_serving(oc_context *context, const oc_entry *entry) {
    const oc_program *program = context->program;
    if (!OC_HAS_VARIANTS) return entry;
    const int variant = oc_variant(program, (int)(entry - program->entries), context->sizes);
    if (variant >= 0) return &program->entries[variant];
    oc_refuse(context, OC_BAD_VALUE, "%s", program->faults[-1 - variant]);
    return NULL;
}

/* An output's shape, and with `data`, the elements of one that the context owns. */
OC_INLINE int oc_describe_output(oc_context *context, const char *name, const void **data, int64_t *shape, int *rank) {
    if (!context || !name) return OC_BAD_ARGUMENT;
    const char *own_name = name;
    const oc_entry *entry = oc_entry_of(context->program, &own_name);
    for (int port = entry ? entry->input_count : 0; entry && port < entry->io_count; port++) {
        if (strcmp(entry->io[port].name, own_name) != 0) continue;
        const oc_entry *variant = oc_serving(context, entry);
        if (!variant) return OC_BAD_VALUE;
        const int slot = OC_SIZES_FROM_DATA ? variant->io[port].data_dependent_slot : -1;
        if (slot >= 0 && context->finished != variant)
            return oc_refuse(context, OC_BAD_ARGUMENT, "the size of %s depends on the data; ask right after a run that succeeds", name);
        if (data && slot < 0) return oc_refuse(context, OC_BAD_ARGUMENT, "%s is written to the caller's buffer; read it there", name);
        /* An empty output may have no memory, and memcpy and its like take no null pointer. */
        if (data) *data = oc_late_blocks(context)[slot] ? oc_late_blocks(context)[slot] : (char *)context;
        if (shape) variant->shape(context->sizes + entry->first_size, port, shape);
        if (rank) *rank = variant->io[port].rank;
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

/* A message holds its offending value, if it has one, where it has a byte of 1. */
OC_FUNCTION int oc_report_fault(oc_context *context, const char *message) {
    const char *mark = strchr(message, 1);
    if (!mark) return oc_refuse(context, OC_BAD_VALUE, "%s", message);
    return oc_refuse(context, OC_BAD_VALUE, "%.*s%" PRId64 "%s", (int)(mark - message), message,
                     context->frame.fault_value, mark + 1);
}

OC_FUNCTION int oc_run_steps(oc_context *context, const oc_entry *entry) {
    const oc_program *program = context->program;
    oc_frame *frame = &context->frame;
    const oc_scratch usual_scratch = context->scratch;
    frame->sizes = context->sizes + entry->first_size;
    for (int number = entry->first_step; number < entry->end_step; number++) {
        const oc_step *step = &program->steps[number];
        if (OC_SIZES_FROM_DATA && entry->room) {
            bool is_empty;
            context->scratch = usual_scratch;
            const int status = oc_make_room(context, entry, number, &is_empty);
            if (status != OC_OK) return status;
            if (is_empty) continue;
        }
        for (int each = 0; each < step->places; each++) {
            oc_place place = program->places[step->first_place + (uint32_t)each];
            if (OC_SIZES_FROM_DATA && place.block == OC_SIZE_BLOCK) frame->buffers[each] = &frame->sizes[place.offset];
            else frame->buffers[each] = context->blocks[place.block] + (size_t)place.offset * OC_ALIGNMENT;
        }
        if (step->kernel == OC_JUMP) {
            if (step->places == 0 || !*(const bool *)frame->buffers[0]) number = (int)step->detail - 1;
            continue;
        }
        oc_run_kernel(context, step);
        if (frame->fault) return oc_report_fault(context, program->faults[step->detail + (uint32_t)frame->fault - 1]);
        if (context->observer) context->observer(context->observer_data, number, frame->buffers);
    }
    return OC_OK;
}

OC_SHARED int oc_run(oc_context *context, int entry_number, void *const *ports) {
    if (!context || !ports) return OC_BAD_ARGUMENT;
    context->error[0] = 0;
    const oc_entry *called = &context->program->entries[entry_number];
    if (OC_HAS_TIED_AXES && oc_check_tied_axes(context, called) != OC_OK) return OC_BAD_SIZE;
    const oc_entry *entry = oc_serving(context, called);
    if (!entry) return OC_BAD_VALUE;
    for (int port = 0; port < entry->io_count; port++) {
        if (OC_SIZES_FROM_DATA && entry->io[port].data_dependent_slot >= 0) continue;
        if (OC_SIZES_FROM_DATA && oc_is_late(context, ports[port]))
            return oc_refuse(context, OC_BAD_ARGUMENT, "the buffer %s is the context's own; pass a copy", entry->io[port].name);
        if (!ports[port] && !entry->io[port].empty)
            return oc_refuse(context, OC_BAD_ARGUMENT, "the buffer %s is null", entry->io[port].name);
        context->blocks[OC_FIRST_IO_BLOCK + port] = ports[port];
    }
    if (OC_SIZES_FROM_DATA) oc_empty_late_slots(context);
    const oc_scratch scratch = context->scratch;
    int status = oc_begin_run(context);
    if (status == OC_OK) status = oc_end_run(context, oc_run_steps(context, entry));
    if (OC_SIZES_FROM_DATA) {
        context->scratch = scratch;
        context->finished = status == OC_OK ? entry : NULL;
    }
    return status;
}

/* A null name stands for a program's only entry. */
OC_FUNCTION int oc_run_named(oc_context *context, const char *name, void *const *ports) {
    if (!context) return OC_BAD_ARGUMENT;
    const oc_program *program = context->program;
    for (int number = 0; number < program->entry_count; number++)
        if (name ? strcmp(program->entries[number].name, name) == 0 : program->entry_count == 1) return oc_run(context, number, ports);
    return oc_refuse(context, OC_BAD_ARGUMENT, "name one of the build's entries: %s", program->entry_names);
}

#endif
