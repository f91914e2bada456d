/* The working memory of a program. Entries never run together, so each lays its buffers out from the same start. */
#ifndef OC_ARENA_H
#define OC_ARENA_H

#include "program.h"

/* In bytes, and multiples of OC_ALIGNMENT. */
typedef struct {
    double arena, scratch; /* The scratch is one thread's. */
} oc_needs;

OC_INLINE double oc_total_bytes(oc_needs needs, int threads) { return needs.arena + needs.scratch * threads; }

OC_FUNCTION bool oc_axis_takes(const oc_axis *axis, int64_t length) {
    return length >= axis->low && length <= axis->high && (length - axis->offset) % axis->scale == 0;
}

OC_FUNCTION void oc_example_sizes(const oc_program *program, int64_t *sizes) {
    for (const oc_entry *entry = program->entries; entry < program->entries + program->entry_count; entry++)
        for (const oc_axis *axis = entry->axes; axis < entry->axes + entry->axis_count; axis++)
            sizes[entry->first_size + axis->slot] = (axis->example - axis->offset) / axis->scale;
}

OC_FUNCTION double oc_aligned(double bytes) {
    if (bytes <= 0) return 0;
    if (bytes > 0x1p52) return bytes; /* No machine has that much, and the conversion could overflow. */
    return (double)(((int64_t)bytes + OC_ALIGNMENT - 1) / OC_ALIGNMENT * OC_ALIGNMENT);
}

/* The number of the variant of an entry that serves these sizes, which are all the program's. Negative if none does. */
OC_INLINE int oc_variant(const oc_program *program, int number, const int64_t *sizes) {
    const oc_entry *entry = &program->entries[number];
    return OC_HAS_VARIANTS && entry->choose ? entry->choose(sizes + entry->first_size) : number;
}

/* The largest of the entries' needs at these sizes. `starts`, of slot_count + 1, gets each slot's place in the arena. */
OC_FUNCTION oc_needs oc_lay_out(const oc_program *program, const int64_t *sizes, double *starts) {
    oc_needs most = {0, 0};
    for (int slot = 0; OC_HAS_VARIANTS && slot < program->slot_count; slot++) starts[slot] = 0;
    for (int number = 0; number < program->entry_count; number++) {
        const int variant = oc_variant(program, number, sizes);
        if (variant < 0) continue; /* A caller who sets one axis after another may pass through such sizes. */
        const oc_entry *entry = &program->entries[variant];
        double *own = starts + entry->first_slot, end = (double)entry->arena_bytes;
        entry->measure(sizes + entry->first_size, own);
        for (int slot = 0; slot < entry->slot_count; slot++) {
            const double bytes = oc_aligned(own[slot]);
            own[slot] = end;
            end += bytes;
        }
        const double scratch = oc_aligned(own[entry->slot_count]);
        if (end > most.arena) most.arena = end;
        if (scratch > most.scratch) most.scratch = scratch;
    }
    return most;
}

#endif
