/* Lays out the arena, which is a program's working memory. Entries never run at the same time, so every entry places
 * its buffers from the same start. */
#ifndef OC_ARENA_H
#define OC_ARENA_H

#include "program.h"

/* The working memory that a program needs, in bytes. Both sizes are multiples of OC_ALIGNMENT. */
typedef struct {
    double arena, scratch; /* The scratch is for one thread. */
} oc_memory_needs;

OC_INLINE double oc_total_bytes(oc_memory_needs needs, int threads) { return needs.arena + needs.scratch * threads; }

OC_FUNCTION bool oc_axis_accepts(const oc_axis *axis, int64_t length) {
    return length >= axis->low && length <= axis->high && (length - axis->offset) % axis->scale == 0;
}

/* Sets every dynamic size to that of the example inputs. */
OC_FUNCTION void oc_example_sizes(const oc_program *program, int64_t *sizes) {
    for (const oc_entry *entry = program->entries; entry < program->entries + program->entry_count; entry++)
        for (const oc_axis *axis = entry->axes; axis < entry->axes + entry->axis_count; axis++)
            sizes[entry->first_size + axis->slot] = (axis->example - axis->offset) / axis->scale;
}

/* Rounds a size up to a multiple of OC_ALIGNMENT. */
OC_FUNCTION double oc_aligned(double bytes) {
    if (bytes <= 0) return 0;
    if (bytes > 0x1p52) return bytes; /* No machine has that much, and the conversion could overflow. */
    return (double)(((int64_t)bytes + OC_ALIGNMENT - 1) / OC_ALIGNMENT * OC_ALIGNMENT);
}

/* Returns the index of the entry's variant that serves the program's `sizes`, or a negative number if none does. */
OC_INLINE int oc_variant_index(const oc_program *program, int entry_index, const int64_t *sizes) {
    const oc_entry *entry = &program->entries[entry_index];
    return OC_HAS_VARIANTS && entry->choose ? entry->choose(sizes + entry->first_size) : entry_index;
}

/* Returns the largest of the entries' needs at these sizes, and writes each slot's offset in the arena to `starts`,
 * which has slot_count + 1 elements. */
OC_FUNCTION oc_memory_needs oc_lay_out_arena(const oc_program *program, const int64_t *sizes, double *starts) {
    oc_memory_needs largest = {0, 0};
    for (int slot = 0; OC_HAS_VARIANTS && slot < program->slot_count; slot++) starts[slot] = 0;
    for (int entry_index = 0; entry_index < program->entry_count; entry_index++) {
        const int variant = oc_variant_index(program, entry_index, sizes);
        if (variant < 0) continue; /* A caller who sets one axis after another may pass through such sizes. */
        const oc_entry *entry = &program->entries[variant];
        double *entry_starts = starts + entry->first_slot;
        double end = (double)entry->arena_bytes;
        /* The slots' sizes are written first, and then replaced by their offsets. */
        entry->measure(sizes + entry->first_size, entry_starts);
        for (int slot = 0; slot < entry->slot_count; slot++) {
            const double bytes = oc_aligned(entry_starts[slot]);
            entry_starts[slot] = end;
            end += bytes;
        }
        const double scratch = oc_aligned(entry_starts[entry->slot_count]);
        if (end > largest.arena) largest.arena = end;
        if (scratch > largest.scratch) largest.scratch = scratch;
    }
    return largest;
}

#endif
