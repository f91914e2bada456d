/* Which token comes next in a reply, and whether it is the last. The includer defines oc_generate_options. */
#ifndef OC_CHOICE_H
#define OC_CHOICE_H

#include "run.h"
#include "sampling.h"

/* What a build knows of a model that generates. A length of -1 is not set. */
typedef struct {
    int64_t vocabulary, context, chunk;
    bool rewinds;           /* Otherwise its state is recurrent, and can only go on or start anew. */
    int64_t longest_source; /* 0 unless an encoder takes the prompt; the decoder then begins with `start_token`. */
    int64_t start_token, min_length, max_length;
    const int64_t *end_tokens, *forced_first, *forced_last, *suppressed, *suppressed_first;
    const int64_t *bad_words; /* Each word's length, and then its tokens. */
} oc_generator;

typedef struct {
    int64_t token;
    enum { OC_GOES_ON, OC_END_TOKEN, OC_MAX_TOKENS, OC_CONTEXT_FULL } ending;
} oc_choice;

OC_FUNCTION int oc_check_options(oc_context *context, const oc_generate_options *options) {
    const struct {
        const char *name, *range;
        double value;
        bool fits;
    } checks[] = {
        {"max_new_tokens", "1 or more", (double)options->max_new_tokens, options->max_new_tokens > 0 || options->max_new_tokens == -1},
        {"min_new_tokens", "0 or more", (double)options->min_new_tokens, options->min_new_tokens >= -1},
        {"no_repeat_ngram_size", "0 or more", (double)options->no_repeat_ngram_size, options->no_repeat_ngram_size >= 0},
        {"top_k", "1 or more, or 0 for all tokens", (double)options->top_k, options->top_k >= 0},
        {"repetition_penalty", "a number from 1e-9 to 1e9", options->repetition_penalty, options->repetition_penalty >= 1e-9 && options->repetition_penalty <= 1e9},
        {"temperature", "a number from 1e-9 to 1e9, or turn do_sample off", options->temperature,
         !options->do_sample || (options->temperature >= 1e-9 && options->temperature <= 1e9)},
        {"top_p", "a number from 0 to 1", options->top_p, options->top_p >= 0 && options->top_p <= 1},
        {"min_p", "a number from 0 to 1", options->min_p, options->min_p >= 0 && options->min_p <= 1},
    };
    for (size_t each = 0; each < sizeof checks / sizeof *checks; each++)
        if (!checks[each].fits) return oc_refuse(context, OC_BAD_ARGUMENT, "%s is %g; give %s", checks[each].name, checks[each].value, checks[each].range);
    return OC_OK;
}

OC_FUNCTION int oc_check_tokens(oc_context *context, const oc_generator *model, const int64_t *tokens, int64_t length) {
    if (!tokens || length < 1) return oc_refuse(context, OC_BAD_SIZE, "the prompt has no tokens; give some text");
    for (int64_t at = 0; at < length; at++)
        if (tokens[at] < 0 || tokens[at] >= model->vocabulary)
            return oc_refuse(context, OC_BAD_VALUE, "the prompt has the token %" PRId64 "; give only the model's, 0 to %" PRId64, tokens[at], model->vocabulary - 1);
    return OC_OK;
}

OC_FUNCTION int oc_check_prompt(oc_context *context, const oc_generator *model, const int64_t *prompt, int64_t length, const oc_generate_options *options) {
    if (!context || !options) return OC_BAD_ARGUMENT;
    const int64_t longest = model->longest_source ? model->longest_source : model->context - 1;
    if (length > longest)
        return oc_refuse(context, OC_BAD_SIZE,
                         "the prompt has %" PRId64 " tokens, and a context of %" PRId64 " takes %" PRId64 " before a reply; shorten it, or build with a larger --max-length",
                         length, model->context, longest);
    if (!model->longest_source && options->max_new_tokens < 0 && length >= model->max_length)
        return oc_refuse(context, OC_BAD_SIZE, "the prompt has %" PRId64 " tokens, and the model's max_length is %" PRId64 "; give max_new_tokens", length, model->max_length);
    const int status = oc_check_options(context, options);
    return status == OC_OK ? oc_check_tokens(context, model, prompt, length) : status;
}

OC_FUNCTION bool oc_is_last_allowed(const oc_generator *model, int64_t length, int64_t written, const oc_generate_options *options) {
    return options->max_new_tokens < 0 ? length + 1 >= model->max_length : written + 1 >= options->max_new_tokens;
}

/* In transformers' order. */
OC_FUNCTION void oc_apply_rules(const oc_generator *model, oc_scores scores, const int64_t *tokens, int64_t length, int64_t written,
                                const oc_generate_options *options) {
    if (options->repetition_penalty != 1) oc_penalise(scores, tokens, length, (float)options->repetition_penalty);
    const int64_t size = options->no_repeat_ngram_size;
    for (int64_t at = 0; size > 0 && size <= length - at; at++) oc_forbid_completion(scores, tokens, length, tokens + at, size);
    for (const int64_t *word = model->bad_words; *word != OC_END_OF_LIST; word += *word + 1) oc_forbid_completion(scores, tokens, length, word + 1, *word);
    if (options->min_new_tokens < 0 ? length < model->min_length : written < options->min_new_tokens) oc_forbid(scores, model->end_tokens);
    if (length == 1) oc_force(scores, model->forced_first);
    if (oc_is_last_allowed(model, length, written, options)) oc_force(scores, model->forced_last);
    oc_forbid(scores, model->suppressed);
    const bool first_is_forced = length - written == 1 && *model->forced_first != OC_END_OF_LIST;
    if (written == (first_is_forced ? 1 : 0)) oc_forbid(scores, model->suppressed_first);
}

OC_FUNCTION int64_t oc_sample(oc_scores scores, int64_t likeliest, int64_t written, const oc_generate_options *options) {
    for (int64_t token = 0; token < scores.count; token++) scores.logits[token] /= (float)options->temperature;
    const float highest = scores.logits[likeliest];
    if (options->top_k > 0 && options->top_k < scores.count) oc_forbid_below(scores, oc_kth_largest(scores, options->top_k));
    if (options->top_p < 1) oc_forbid_below(scores, oc_lowest_of_nucleus(scores, highest, options->top_p));
    if (options->min_p > 0) oc_forbid_below(scores, highest + logf((float)options->min_p));
    return oc_draw(scores, likeliest, options->seed, written);
}

OC_FUNCTION int oc_choose_token(oc_context *context, const oc_generator *model, float *logits, const int64_t *tokens, int64_t length, int64_t written,
                                const oc_generate_options *options, oc_choice *choice) {
    if (!context || !logits || !options) return OC_BAD_ARGUMENT;
    int status = oc_check_options(context, options);
    if (status == OC_OK) status = oc_check_tokens(context, model, tokens, length);
    if (status != OC_OK) return status;
    const oc_scores scores = {logits, model->vocabulary, malloc((size_t)oc_max(model->vocabulary, length) * sizeof(float))};
    if (!scores.spare) return oc_refuse(context, OC_OUT_OF_MEMORY, "cannot allocate memory to choose a token");

    oc_apply_rules(model, scores, tokens, length, written, options);
    int64_t token = oc_likeliest(scores);
    if (isnan(logits[token])) status = oc_refuse(context, OC_BAD_VALUE, "the model's logits are NaN; build it in float32, or check its weights");
    else if (options->do_sample && isfinite(logits[token])) token = oc_sample(scores, token, written, options);
    free(scores.spare);

    *choice = (oc_choice){token, OC_GOES_ON};
    if (oc_is_listed(model->end_tokens, token)) choice->ending = OC_END_TOKEN;
    else if (oc_is_last_allowed(model, length, written, options)) choice->ending = OC_MAX_TOKENS;
    else if (length + 1 >= model->context) choice->ending = OC_CONTEXT_FULL;
    return status;
}

#endif
