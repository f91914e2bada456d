/* The loop of prefill and decode, over the entries `cached`, `encode` and `decode`. */
#ifndef OC_GENERATE_H
#define OC_GENERATE_H

#include "choice.h"

/* Always recompute the last 8 prompt tokens, even when they are cached. Kernels for fewer rows round differently, and
 * a prompt that is given again should get the same reply. The loops in Python and JavaScript do the same. */
enum { OC_MIN_PREFILL_TOKENS = 8 };

/* The state of one reply while it is generated. */
typedef struct {
    oc_context *context;
    const oc_generator *model;
    oc_generate_options options;
    const int64_t *source; /* The encoder's tokens, or null if there is no encoder. */
    int64_t source_length;
    int64_t *tokens; /* The decoder's tokens. The last `generated` of `length` are the reply. */
    int64_t length, generated;
    int64_t *cached_tokens, *cached_source; /* What the KV cache holds, as the entry `cached` gives it. */
    bool *positions;                        /* This serves as the inputs of which only the length is read. */
    float *logits;
} oc_reply;

/* Check the prompt, and allocate the reply's buffers. Call oc_end_reply whether or not this succeeds. */
OC_FUNCTION int oc_begin_reply(oc_reply *reply, const int64_t *prompt, int64_t length) {
    const oc_generator *model = reply->model;
    const int status = oc_check_prompt(reply->context, model, prompt, length, &reply->options);
    if (status != OC_OK) return status;
    reply->tokens = calloc((size_t)model->context_length, sizeof(int64_t));
    /* The KV cache has room for one chunk past the context window, and a chunk is never longer than that window. */
    reply->cached_tokens = calloc((size_t)(2 * model->context_length), sizeof(int64_t));
    reply->cached_source = calloc((size_t)model->max_source_length + 1, sizeof(int64_t));
    reply->positions = calloc((size_t)oc_max(model->context_length, model->max_source_length), sizeof(bool));
    reply->logits = calloc((size_t)model->vocabulary_size, sizeof(float));
    if (!reply->tokens || !reply->cached_tokens || !reply->cached_source || !reply->positions || !reply->logits)
        return oc_refuse(reply->context, OC_OUT_OF_MEMORY, "cannot allocate memory for a reply");
    if (model->max_source_length) {
        reply->source = prompt;
        reply->source_length = length;
        prompt = &model->start_token;
        length = 1;
    }
    memcpy(reply->tokens, prompt, (size_t)length * sizeof *prompt);
    reply->length = length;
    return OC_OK;
}

OC_FUNCTION void oc_end_reply(oc_reply *reply) {
    free(reply->tokens);
    free(reply->cached_tokens);
    free(reply->cached_source);
    free(reply->positions);
    free(reply->logits);
}

OC_FUNCTION int64_t oc_common_prefix_length(const int64_t *first, const int64_t *second, int64_t limit) {
    int64_t length = 0;
    while (length < limit && first[length] == second[length]) length++;
    return length;
}

/* Run the encoder, which fills the cross-attention KV cache. Its output is not needed. */
OC_FUNCTION int oc_encode_source(oc_reply *reply) {
    int64_t shape[3];
    int status = oc_set_size(reply->context, "encode.source:1", reply->source_length);
    if (status == OC_OK) status = oc_output_shape(reply->context, "encode.hidden", shape, NULL);
    if (status != OC_OK) return status;
    float *hidden = malloc((size_t)(shape[1] * shape[2]) * sizeof(float));
    if (!hidden) return oc_refuse(reply->context, OC_OUT_OF_MEMORY, "cannot allocate memory for the encoder's output");
    status = oc_run_named(reply->context, "encode", (void *const[]){(void *)reply->source, hidden});
    free(hidden);
    return status;
}

/* Set `position` to the number of tokens that the KV cache can supply, and encode the source if it has another.
 * The cache is asked before every token, since the caller's callback may have used the context. */
OC_FUNCTION int oc_reuse_prefix(oc_reply *reply, int64_t *position) {
    int64_t lengths[2];
    void *const outputs[] = {reply->cached_tokens, reply->cached_source, lengths};
    const int status = oc_run_named(reply->context, "cached", outputs);
    *position = 0;
    if (status != OC_OK) return status;
    const int64_t cached_length = lengths[0], source_length = lengths[1];
    if (reply->source) {
        const bool is_encoded =
            source_length == reply->source_length &&
            oc_common_prefix_length(reply->source, reply->cached_source, source_length) == source_length;
        if (!is_encoded) return oc_encode_source(reply);
    }
    const int64_t recomputed = reply->generated || !reply->model->is_trimmable ? 1 : OC_MIN_PREFILL_TOKENS;
    const int64_t limit = oc_min(cached_length, reply->length - recomputed);
    const int64_t common = oc_common_prefix_length(reply->tokens, reply->cached_tokens, limit);
    if (reply->model->is_trimmable || common == cached_length) *position = common;
    return OC_OK;
}

/* Call `decode` on `count` tokens from `position` on. */
OC_FUNCTION int oc_feed_chunk(oc_reply *reply, int64_t position, int64_t count) {
    int status = oc_set_size(reply->context, "decode.upto:0", position + 1);
    if (status == OC_OK && reply->model->max_chunk > 1) status = oc_set_size(reply->context, "decode.tokens:0", count);
    if (status == OC_OK && reply->source) status = oc_set_size(reply->context, "decode.source:0", reply->source_length);
    if (status != OC_OK) return status;
    void *const without_source[] = {reply->tokens + position, reply->positions, reply->logits};
    void *const with_source[] = {reply->tokens + position, reply->positions, reply->positions, reply->logits};
    return oc_run_named(reply->context, "decode", reply->source ? with_source : without_source);
}

/* Feed the tokens that the KV cache lacks, in chunks of equal size, and leave in `logits` those after the last. */
OC_FUNCTION int oc_feed_uncached(oc_reply *reply) {
    int64_t position;
    int status = oc_reuse_prefix(reply, &position);
    while (status == OC_OK && position < reply->length) {
        const int64_t remaining = reply->length - position;
        const int64_t count = remaining / oc_ceil_divide(remaining, reply->model->max_chunk);
        status = oc_feed_chunk(reply, position, count);
        position += count;
    }
    return status;
}

/* Return whether any logit is NaN or +infinity. */
OC_FUNCTION bool oc_has_overflowed(const oc_reply *reply) {
    int overflowed = 0;
    for (int64_t token = 0; token < reply->model->vocabulary_size; token++)
        overflowed |= !(reply->logits[token] < INFINITY);
    return overflowed;
}

/* Generate one more token. The first call of a reply is its prefill. */
OC_FUNCTION int oc_extend_reply(oc_reply *reply, oc_choice *choice) {
    int status = oc_feed_uncached(reply);
    /* An overflow spoils its whole chunk of the KV cache, so this one may be left from another prompt. */
    if (status == OC_OK && oc_has_overflowed(reply)) {
        status = oc_reset(reply->context);
        if (status == OC_OK) status = oc_feed_uncached(reply);
        if (status == OC_OK && oc_has_overflowed(reply))
            return oc_refuse(reply->context, OC_BAD_VALUE,
                             "the logits are not finite, as when a float16 KV cache overflows; build in float32");
    }
    if (status != OC_OK) return status;
    status = oc_choose_token(reply->context, reply->model, reply->logits, reply->tokens, reply->length,
                             reply->generated, &reply->options, choice);
    if (status != OC_OK) return status;
    reply->tokens[reply->length++] = choice->token;
    reply->generated++;
    return OC_OK;
}

#endif
