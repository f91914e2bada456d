/* One step of the engine: the scheduled rows are computed, and their logits become each request's next tokens. */
#ifndef OC_ENGINE_STEP_H
#define OC_ENGINE_STEP_H

#include "scheduler.h"

/* Take a span's results: its tokens are cached, and each row of logits gives a token as long as the guesses hold. */
OC_FUNCTION void oc_take_span_results(oc_engine *engine, const oc_span *span, const float *logits) {
    oc_request *request = span->request;
    oc_sequence *sequence = span->beam->sequence;
    const bool has_logits = oc_wanted_rows(span) > 0;
    sequence->computed += span->rows - span->guesses;
    if (span->ends_at_checkpoint) oc_keep_copy(&engine->caches, &engine->kept, sequence);
    if (!has_logits) return;
    int64_t right = 0;
    while (oc_give_logits(&engine->caches, request, span->beam, logits + right * request->model->vocabulary_size)) {
        if (oc_searches_beams(request) || request->options.has_logits_hook) return;
        const int64_t guess = right < span->guesses ? sequence->tokens[sequence->length] : OC_NOT_SET;
        oc_choose_if_ready(engine, request);
        if (request->has_ended || sequence->tokens[sequence->length - 1] != guess) break;
        sequence->computed++;
        right++;
    }
    if (span->guesses > 0) oc_learn_from_guesses(request, right);
}

/* Hand the logits of a step to its requests. */
OC_FUNCTION void oc_take_results(oc_engine *engine) {
    const oc_batch *batch = &engine->batch;
    /* A request that fails forgets what its beams have computed, so their rows are counted first. */
    int64_t wanted[OC_MAX_ROWS];
    for (int64_t index = 0; index < batch->span_count; index++) wanted[index] = oc_wanted_rows(&batch->spans[index]);
    for (int64_t index = 0, first_wanted = 0; index < batch->span_count; first_wanted += wanted[index++]) {
        const oc_span *span = &batch->spans[index];
        span->request->runs_alone = false;
        if (span->request->has_ended) continue;
        oc_take_span_results(engine, span, batch->logits + first_wanted * engine->caches.model->vocabulary_size);
    }
    /* Beams change places when they are extended, so that waits until no span refers to them. */
    for (int64_t index = 0; index < batch->span_count; index++)
        if (!batch->spans[index].request->options.has_logits_hook)
            oc_choose_if_ready(engine, batch->spans[index].request);
}

/* Deal with a step that the model could not compute. A request fails only if it had that step to itself. Of several,
 * any may be the cause, such as the long prompt whose rows the system has no memory for, so each is tried alone. */
OC_FUNCTION void oc_take_failure(oc_engine *engine, int status) {
    oc_caches *caches = &engine->caches;
    const oc_batch *batch = &engine->batch;
    oc_request *newest = batch->spans[batch->span_count - 1].request;
    if (oc_comes_first(batch, newest)) {
        oc_fail_request(caches, newest, status, engine->context->error);
        return;
    }
    for (const oc_span *span = batch->spans; span < batch->spans + batch->span_count; span++) {
        oc_sequence *sequence = span->beam->sequence;
        /* Keys and values can be written again, but a recurrent state may be half updated. */
        oc_cut_back(caches, sequence, oc_has_cache(caches, OC_STATE_CACHE) ? 0 : sequence->computed);
        span->request->runs_alone = true;
    }
}

/* Compute one step, and return how many rows it had. */
OC_FUNCTION int64_t oc_step_requests(oc_engine *engine) {
    /* A step is still under way only in a child process whose fork came during it, and left the caches half written. */
    if (engine->is_stepping) oc_empty_caches(engine);
    engine->is_stepping = true;
    oc_batch *batch = &engine->batch;
    oc_schedule(engine);
    if (batch->rows > 0) {
        const int status = oc_run_decoder(engine->context, &engine->caches, batch);
        if (status == OC_OK) oc_take_results(engine);
        else oc_take_failure(engine, status);
    }
    engine->is_stepping = false;
    if (engine->is_reset_due) oc_empty_caches(engine);
    return batch->rows;
}

#endif
