/* The loop over the entries `cached`, `encode` and `decode`, which tasks/generate/entries.py describes. */
#ifndef OC_GENERATE_H
#define OC_GENERATE_H

#include "choice.h"

enum { OC_FEWEST_TOKENS = 8 }; /* As FEWEST_TOKENS in runtime/tasks/generate/prefix.py. */

typedef struct {
    oc_context *context;
    const oc_generator *model;
    oc_generate_options options;
    const int64_t *source;
    int64_t source_length;
    int64_t *tokens; /* The decoder's. The last `written` of `length` are the reply. */
    int64_t length, written;
    int64_t *held_tokens, *held_source; /* What the cache holds. */
    bool *span;                         /* For the inputs of which only the length is read. */
    float *logits;
} oc_reply;

OC_FUNCTION int oc_begin_reply(oc_reply *reply, const int64_t *prompt, int64_t length) {
    const oc_generator *model = reply->model;
    const int status = oc_check_prompt(reply->context, model, prompt, length, &reply->options);
    if (status != OC_OK) return status;
    reply->tokens = calloc((size_t)model->context, sizeof(int64_t));
    reply->held_tokens = calloc((size_t)(2 * model->context), sizeof(int64_t));
    reply->held_source = calloc((size_t)model->longest_source + 1, sizeof(int64_t));
    reply->span = calloc((size_t)oc_max(model->context, model->longest_source), sizeof(bool));
    reply->logits = calloc((size_t)model->vocabulary, sizeof(float));
    if (!reply->tokens || !reply->held_tokens || !reply->held_source || !reply->span || !reply->logits)
        return oc_refuse(reply->context, OC_OUT_OF_MEMORY, "cannot allocate memory for a reply");
    if (model->longest_source) {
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
    free(reply->held_tokens);
    free(reply->held_source);
    free(reply->span);
    free(reply->logits);
}

OC_FUNCTION int64_t oc_common_length(const int64_t *one, const int64_t *other, int64_t most) {
    int64_t length = 0;
    while (length < most && one[length] == other[length]) length++;
    return length;
}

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

/* Where feeding must start. It is asked before every token, since the callback may have used the context. */
OC_FUNCTION int oc_resume(oc_reply *reply, int64_t *position) {
    int64_t held[2];
    const int status = oc_run_named(reply->context, "cached", (void *const[]){reply->held_tokens, reply->held_source, held});
    *position = 0;
    if (status != OC_OK) return status;
    if (reply->source && (held[1] != reply->source_length || oc_common_length(reply->source, reply->held_source, held[1]) != held[1]))
        return oc_encode_source(reply);
    const int64_t fewest = reply->written || !reply->model->rewinds ? 1 : OC_FEWEST_TOKENS;
    const int64_t common = oc_common_length(reply->tokens, reply->held_tokens, oc_min(held[0], reply->length - fewest));
    if (reply->model->rewinds || common == held[0]) *position = common;
    return OC_OK;
}

OC_FUNCTION int oc_feed(oc_reply *reply, int64_t position, int64_t count) {
    int status = oc_set_size(reply->context, "decode.upto:0", position + 1);
    if (status == OC_OK && reply->model->chunk > 1) status = oc_set_size(reply->context, "decode.tokens:0", count);
    if (status == OC_OK && reply->source) status = oc_set_size(reply->context, "decode.source:0", reply->source_length);
    void *const ports[] = {reply->tokens + position, reply->span, reply->source ? (void *)reply->span : (void *)reply->logits, reply->logits};
    return status == OC_OK ? oc_run_named(reply->context, "decode", ports) : status;
}

/* Leaves in `logits` those after all the tokens. */
OC_FUNCTION int oc_feed_rest(oc_reply *reply) {
    int64_t position;
    int status = oc_resume(reply, &position);
    while (status == OC_OK && position < reply->length) {
        const int64_t rest = reply->length - position, count = rest / oc_ceil_divide(rest, reply->model->chunk);
        status = oc_feed(reply, position, count);
        position += count;
    }
    return status;
}

OC_FUNCTION bool oc_has_overflowed(const oc_reply *reply) {
    int overflowed = 0;
    for (int64_t token = 0; token < reply->model->vocabulary; token++) overflowed |= !(reply->logits[token] < INFINITY);
    return overflowed;
}

OC_FUNCTION int oc_extend_reply(oc_reply *reply, oc_choice *choice) {
    int status = oc_feed_rest(reply);
    /* An overflow spoils its whole chunk of the KV cache, so this one may be left from another prompt. */
    if (status == OC_OK && oc_has_overflowed(reply)) {
        status = oc_reset(reply->context);
        if (status == OC_OK) status = oc_feed_rest(reply);
        if (status == OC_OK && oc_has_overflowed(reply))
            return oc_refuse(reply->context, OC_BAD_VALUE,
                             "the logits are not finite, as when a float16 KV cache overflows; build in float32");
    }
    if (status == OC_OK) status = oc_choose_token(reply->context, reply->model, reply->logits, reply->tokens, reply->length, reply->written, &reply->options, choice);
    if (status != OC_OK) return status;
    reply->tokens[reply->length++] = choice->token;
    reply->written++;
    return OC_OK;
}

#endif
