/* The engine is all that generation keeps in a context: its requests, its caches and its limits. */
#ifndef OC_ENGINE_H
#define OC_ENGINE_H

#include "batch.h"
#include "beams.h"
#include "prefix_cache.h"

enum {
    OC_DEFAULT_SEQUENCES = 16,
    OC_LEAST_DEFAULT_CACHE_BYTES = 1 << 30,
    /* A pool that has doubled its way to this can have taken 1 GiB of WebAssembly's 4, whose allocator rounds each
     * block up to a power of two, and does not reuse it for another size. */
    OC_DEFAULT_CACHE_BYTES_IN_32_BITS = 1 << 28,
};

typedef struct {
    oc_context *context;
    oc_caches caches;
    oc_prefix_cache kept;
    oc_request *oldest;
    int64_t max_sequences, max_rows;
    size_t cache_bytes;
    bool is_stepping;
    bool is_reset_due; /* A reset came during a step, from an observer, and waits for the end of it. */
    float *scratch;    /* This is for the filters. */
    oc_batch batch;
} oc_engine;

/* Give back the memory that no request is using: that of the kept sequences, and of each pool that is then empty. */
OC_FUNCTION void oc_free_unused_memory(oc_engine *engine) {
    oc_evict_all(&engine->caches, &engine->kept);
#ifndef __wasm__ /* There a pool's block could serve nothing of another size, not even the pool as it grows again. */
    for (int kind = 0; kind < OC_CACHE_KINDS; kind++)
        if (engine->caches.pools[kind].used == 0) oc_empty_pool(&engine->caches.pools[kind]);
#endif
}

/* Empty the caches, and give their memory back. Requests that have not ended are computed again. */
OC_FUNCTION void oc_empty_caches(oc_engine *engine) {
    oc_evict_all(&engine->caches, &engine->kept);
    for (oc_request *request = engine->oldest; request; request = request->next)
        oc_uncache_request(&engine->caches, request);
    for (int kind = 0; kind < OC_CACHE_KINDS; kind++) oc_empty_pool(&engine->caches.pools[kind]);
    engine->is_reset_due = false;
}

/* Hand what an ended or cancelled request has computed to the prefix cache. Its tokens stay readable. */
OC_FUNCTION void oc_retire(oc_engine *engine, oc_request *request) {
    oc_keep_copy(&engine->caches, &engine->kept, request->beams->sequence);
    oc_uncache_request(&engine->caches, request);
    for (oc_beam *beam = request->beams; beam < request->beams + request->places; beam++) {
        free(beam->logits);
        beam->logits = NULL;
    }
}

OC_FUNCTION void oc_release_request(oc_engine *engine, oc_request *request) {
    oc_request **link = &engine->oldest;
    while (*link != request) link = &(*link)->next;
    *link = request->next;
    oc_retire(engine, request);
    oc_free_request(&engine->caches, request);
}

/* This is called when the context is reset, and when it closes. */
OC_FUNCTION void oc_reset_engine(void *extension, bool is_closing) {
    oc_engine *engine = extension;
    if (engine->is_stepping && !is_closing) engine->is_reset_due = true;
    else oc_empty_caches(engine);
    if (!is_closing) return;
    while (engine->oldest) oc_release_request(engine, engine->oldest);
    oc_free_batch(&engine->batch);
    free(engine->scratch);
    free(engine);
}

/* Return the default of cache_bytes, which where addresses have 64 bits lets one sequence fill its context window. */
OC_FUNCTION size_t oc_default_cache_bytes(const oc_generator *model) {
    if (sizeof(size_t) < sizeof(int64_t)) return OC_DEFAULT_CACHE_BYTES_IN_32_BITS;
    const int64_t context_bytes = oc_pages_for(model->context_length) * (int64_t)model->page_bytes[OC_FULL_CACHE];
    return (size_t)oc_max(context_bytes, OC_LEAST_DEFAULT_CACHE_BYTES);
}

OC_FUNCTION void oc_apply_limits(oc_engine *engine, const oc_limits *limits) {
    const oc_generator *model = engine->caches.model;
    engine->cache_bytes = limits->cache_bytes ? limits->cache_bytes : oc_default_cache_bytes(model);
    engine->max_sequences = limits->max_sequences ? (int64_t)limits->max_sequences : OC_DEFAULT_SEQUENCES;
    const bool has_fewer_rows = limits->max_step_rows && limits->max_step_rows < (size_t)model->max_rows;
    engine->max_rows = has_fewer_rows ? (int64_t)limits->max_step_rows : model->max_rows;
}

/* Return the context's engine, which is made when it is first needed, or null if there is no memory for it. */
OC_FUNCTION oc_engine *oc_engine_of(oc_context *context, const oc_generator *model) {
    if (context->extension) return context->extension;
    oc_engine *engine = calloc(1, sizeof *engine);
    if (!engine) return NULL;
    engine->context = context;
    engine->caches.model = model;
    for (int kind = 0; kind < OC_CACHE_KINDS; kind++) engine->caches.pools[kind].page_bytes = model->page_bytes[kind];
    oc_apply_limits(engine, &(oc_limits){0});
    engine->scratch = malloc((size_t)oc_max(model->vocabulary_size, model->context_length) * sizeof(float));
    if (!engine->scratch || !oc_allocate_batch(&engine->batch, model)) {
        oc_reset_engine(engine, true);
        return NULL;
    }
    context->reset_extension = oc_reset_engine;
    return context->extension = engine;
}

OC_FUNCTION int oc_set_limits(oc_context *context, const oc_generator *model, const oc_limits *limits) {
    if (limits->max_sequences > OC_MAX_ROWS)
        return oc_refuse(context, OC_BAD_ARGUMENT, "max_sequences is %zu; give 1 to %d", limits->max_sequences,
                         OC_MAX_ROWS);
    oc_engine *engine = oc_engine_of(context, model);
    if (!engine) return oc_refuse(context, OC_OUT_OF_MEMORY, "cannot allocate memory for generation; free some");
    oc_apply_limits(engine, limits);
    return OC_OK;
}

OC_FUNCTION int oc_submit(oc_context *context, const oc_generator *model, const oc_prompt *prompt,
                          const oc_generate_options *options, oc_request **request) {
    const int status = oc_check_request(oc_last_error(context), model, prompt, options);
    if (status != OC_OK) return status;
    oc_engine *engine = oc_engine_of(context, model);
    *request = engine ? oc_new_request(&engine->caches, prompt, options) : NULL;
    if (engine && !*request) {
        oc_free_unused_memory(engine);
        *request = oc_new_request(&engine->caches, prompt, options);
    }
    if (!*request) return oc_refuse(context, OC_OUT_OF_MEMORY, "cannot allocate memory for a reply; free some");
    oc_request **link = &engine->oldest;
    while (*link) link = &(*link)->next;
    *link = *request;
    return OC_OK;
}

/* Choose a request's next tokens, if all its beams have their logits. */
OC_FUNCTION void oc_choose_if_ready(oc_engine *engine, oc_request *request) {
    if (!oc_has_all_logits(request)) return;
    if (oc_searches_beams(request)) oc_search_beams(&engine->caches, request, engine->scratch);
    else oc_extend_reply(&engine->caches, request, engine->scratch);
    if (request->has_ended) oc_retire(engine, request);
}

#endif
