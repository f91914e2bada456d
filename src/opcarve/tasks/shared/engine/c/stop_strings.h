/* Finds stop strings as transformers does: one must end within the latest token, and may begin in the prompt. */
#ifndef OC_STOP_STRINGS_H
#define OC_STOP_STRINGS_H

#include "generator.h"

typedef struct {
    const char *bytes;
    size_t length;
} oc_text;

/* Return a token's text, which is empty if the table lacks it. */
OC_FUNCTION oc_text oc_text_of(const oc_token_texts *texts, int64_t token) {
    size_t low = 0, high = texts->count;
    while (low < high) {
        const size_t middle = (low + high) / 2;
        if (texts->tokens[middle] < token) low = middle + 1;
        else high = middle;
    }
    if (low == texts->count || texts->tokens[low] != token) return (oc_text){"", 0};
    return (oc_text){texts->bytes + texts->starts[low], texts->starts[low + 1] - texts->starts[low]};
}

/* Return whether the texts of `tokens`, followed by `last`, end in `stop`. A token with no text breaks a match. */
OC_FUNCTION bool oc_ends_in(const oc_token_texts *texts, const int64_t *tokens, int64_t length, oc_text last,
                            oc_text stop) {
    while (last.length > 0) {
        const size_t overlap = last.length < stop.length ? last.length : stop.length;
        stop.length -= overlap;
        if (memcmp(last.bytes + last.length - overlap, stop.bytes + stop.length, overlap) != 0) return false;
        if (stop.length == 0) return true;
        if (length == 0) return false;
        last = oc_text_of(texts, tokens[--length]);
    }
    return false;
}

/* Return whether `token`, after `tokens`, completes any of the stop strings. */
OC_FUNCTION bool oc_completes_stop_string(const oc_generate_options *options, const int64_t *tokens, int64_t length,
                                          int64_t token) {
    for (const char *const *stop = options->stop_strings; stop && *stop; stop++)
        for (oc_text last = oc_text_of(options->token_texts, token); last.length > 0; last.length--)
            if (oc_ends_in(options->token_texts, tokens, length, last, (oc_text){*stop, strlen(*stop)})) return true;
    return false;
}

#endif
