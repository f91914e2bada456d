/* Which token comes next in a reply, and whether it is the last. The includer defines oc_generate_options. */
#ifndef OC_CHOICE_H
#define OC_CHOICE_H

#include <time.h>

#include "run.h"
#include "sampling.h"

enum { OC_NOT_SET = -1 }; /* As a length, a temperature or a seed. */

/* What a build knows of a model that generates. */
typedef struct {
    int64_t vocabulary, context, chunk;
    bool rewinds;           /* Otherwise its state is recurrent, and can only go on or start anew. */
    int64_t longest_source; /* 0 unless an encoder takes the prompt; the decoder then begins with `start_token`. */
    int64_t start_token, min_length, max_length;
    const int64_t *end_tokens, *forced_first, *forced_last, *suppressed, *suppressed_first;
    const int64_t *bad_words; /* Each word's length, and then its tokens. */
    oc_generate_options defaults; /* From the model's generation config, with its temperature. */
} oc_generator;

typedef struct {
    int64_t token;
    enum { OC_GOES_ON, OC_END_TOKEN, OC_MAX_TOKENS, OC_CONTEXT_FULL } ending;
} oc_choice;

/* The temperature to sample at, or 0 for the likeliest token. */
OC_FUNCTION double oc_temperature(const oc_generator *model, const oc_generate_options *options) {
    if (options->temperature == OC_NOT_SET) return options->do_sample ? model->defaults.temperature : 0;
    const bool is_turned_off = model->defaults.do_sample && !options->do_sample;
    return is_turned_off ? 0 : options->temperature;
}

/* The options, with a new seed if they set none. The count tells apart calls within one tick of the clock. */
OC_FUNCTION oc_generate_options oc_seeded(oc_generate_options options) {
    static atomic_uint calls;
    if (options.seed != (uint64_t)OC_NOT_SET) return options;
    struct timespec now = {0};
    timespec_get(&now, TIME_UTC);
    const uint64_t nanoseconds = (uint64_t)now.tv_sec * 1000000000u + (uint64_t)now.tv_nsec;
    options.seed = oc_scramble(oc_scramble(nanoseconds) + (uintptr_t)&now) + atomic_fetch_add(&calls, 1);
    return options;
}

OC_FUNCTION int oc_check_options(oc_context *context, const oc_generator *model, const oc_generate_options *options) {
    const double temperature = options->temperature;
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
        {"temperature", "0, or a number from 1e-9 to 1e9", temperature,
         temperature == OC_NOT_SET || temperature == 0 || (temperature >= 1e-9 && temperature <= 1e9)},
        {"top_p", "a number from 0 to 1", options->top_p, options->top_p >= 0 && options->top_p <= 1},
        {"min_p", "a number from 0 to 1", options->min_p, options->min_p >= 0 && options->min_p <= 1},
    };
    for (size_t at = 0; at < sizeof checks / sizeof *checks; at++)
        if (!checks[at].fits)
            return oc_refuse(context, OC_BAD_ARGUMENT, "%s is %g; give %s", checks[at].name, checks[at].value,
                             checks[at].range);
    const oc_generate_options *usual = &model->defaults;
    const bool has_filter =
        options->top_k != usual->top_k || options->top_p != usual->top_p || options->min_p != usual->min_p;
    if (has_filter && temperature == OC_NOT_SET && !options->do_sample && !usual->do_sample)
        return oc_refuse(context, OC_BAD_ARGUMENT,
                         "top_k, top_p and min_p apply only to sampling; give a temperature or do_sample as well");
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
    const int status = oc_check_options(context, model, options);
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

OC_FUNCTION int64_t oc_sample(oc_scores scores, int64_t likeliest, int64_t written, float temperature,
                              const oc_generate_options *options) {
    for (int64_t token = 0; token < scores.count; token++) scores.logits[token] /= temperature;
    const float highest = scores.logits[likeliest];
    if (options->top_k > 0 && options->top_k < scores.count) oc_forbid_below(scores, oc_kth_largest(scores, options->top_k));
    if (options->top_p < 1) oc_forbid_below(scores, oc_lowest_of_nucleus(scores, highest, options->top_p));
    if (options->min_p > 0) oc_forbid_below(scores, highest + logf((float)options->min_p));
    return oc_draw(scores, likeliest, options->seed, written);
}

OC_FUNCTION int oc_choose_token(oc_context *context, const oc_generator *model, float *logits, const int64_t *tokens, int64_t length, int64_t written,
                                const oc_generate_options *options, oc_choice *choice) {
    if (!context || !logits || !options) return OC_BAD_ARGUMENT;
    int status = oc_check_options(context, model, options);
    if (status == OC_OK) status = oc_check_tokens(context, model, tokens, length);
    if (status != OC_OK) return status;
    const oc_scores scores = {logits, model->vocabulary, malloc((size_t)oc_max(model->vocabulary, length) * sizeof(float))};
    if (!scores.spare) return oc_refuse(context, OC_OUT_OF_MEMORY, "cannot allocate memory to choose a token");

    oc_apply_rules(model, scores, tokens, length, written, options);
    int64_t token = oc_likeliest(scores);
    const float temperature = (float)oc_temperature(model, options);
    if (isnan(logits[token])) status = oc_refuse(context, OC_BAD_VALUE, "the model's logits are NaN; build it in float32, or check its weights");
    else if (temperature > 0 && isfinite(logits[token]))
        token = oc_sample(scores, token, written, temperature, options);
    free(scores.spare);

    *choice = (oc_choice){token, OC_GOES_ON};
    if (oc_is_listed(model->end_tokens, token)) choice->ending = OC_END_TOKEN;
    else if (oc_is_last_allowed(model, length, written, options)) choice->ending = OC_MAX_TOKENS;
    else if (length + 1 >= model->context) choice->ending = OC_CONTEXT_FULL;
    return status;
}

#endif
