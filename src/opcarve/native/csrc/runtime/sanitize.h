/* Under AddressSanitizer, a step runs on copies of its buffers.
 *
 * The arena, the state and the weights are each one allocation, inside which the sanitizer sees no border. A copy is
 * an allocation of the buffer's exact size, so a kernel that strays into a neighbour, into padding or into a buffer
 * that is not alive is stopped there. The arena keeps its plan, and its faults show as they would without this. */
#ifndef OC_SANITIZE_H
#define OC_SANITIZE_H

#include "context.h"

#if OC_SANITIZED

void __asan_poison_memory_region(const volatile void *start, size_t bytes);

enum { OC_SCRATCH_GAP = 4 * OC_ALIGNMENT }; /* The poisoned bytes after each thread's scratch. */

/* Allocates a block and poisons the padding after it. */
OC_FUNCTION void *oc_allocate_exactly(size_t bytes) {
    char *memory = oc_allocate(bytes);
    if (!memory) abort();
    __asan_poison_memory_region(memory + bytes, oc_round_up(bytes + 1, OC_ALIGNMENT) - bytes);
    return memory;
}

OC_FUNCTION void oc_run_kernel(oc_context *context, const oc_step *step) {
    const oc_program *program = context->program;
    oc_frame *frame = &context->frame;
    if (!program->place_bytes) { /* The kernels were compiled without the sanitizer. */
        program->kernels[step->kernel](frame);
        return;
    }
    const oc_scratch scratch = context->scratch;
    const size_t stride = scratch.stride + OC_SCRATCH_GAP;
    context->scratch = (oc_scratch){oc_allocate_exactly(stride * (size_t)frame->threads), stride};
    for (int thread = 0; thread < frame->threads; thread++)
        __asan_poison_memory_region(context->scratch.start + (size_t)thread * stride + scratch.stride, OC_SCRATCH_GAP);

    void *originals[step->places + 1];
    int64_t bytes[step->places + 1];
    for (int buffer = 0; buffer < step->places; buffer++) {
        originals[buffer] = frame->buffers[buffer];
        bytes[buffer] = program->place_bytes(frame->sizes, step->first_place + (uint32_t)buffer);
        if (bytes[buffer] < 0) continue; /* It is the caller's. */
        frame->buffers[buffer] = oc_allocate_exactly((size_t)bytes[buffer]);
        memcpy(frame->buffers[buffer], originals[buffer], (size_t)bytes[buffer]);
    }
    program->kernels[step->kernel](frame);
    for (int buffer = 0; buffer < step->places; buffer++) {
        if (bytes[buffer] < 0) continue;
        const bool is_weight = program->places[step->first_place + (uint32_t)buffer].block == OC_WEIGHTS;
        if (!is_weight) memcpy(originals[buffer], frame->buffers[buffer], (size_t)bytes[buffer]);
        oc_release(frame->buffers[buffer]);
        frame->buffers[buffer] = originals[buffer];
    }
    oc_release(context->scratch.start);
    context->scratch = scratch;
}

#else

OC_INLINE void oc_run_kernel(oc_context *context, const oc_step *step) {
    context->program->kernels[step->kernel](&context->frame);
}

#endif

#endif
