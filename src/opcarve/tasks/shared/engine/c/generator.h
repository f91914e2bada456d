/* What a build knows of its language model. NAME.c fills this in, and gives the public types their oc_ names. */
#ifndef OC_GENERATOR_H
#define OC_GENERATOR_H

#include "run.h"

enum {
    OC_NOT_SET = -1,    /* This stands for a length, a token, a temperature or a seed that the caller left open. */
    OC_MAX_ROWS = 256,  /* The most rows in a step, and so the most sequences. */
    OC_PAGE_LENGTH = 64 /* The tokens in a page of the KV cache. */
};

/* The kinds of cache, each with a pool of pages. The first two have a page for every OC_PAGE_LENGTH tokens. */
enum {
    OC_FULL_CACHE,   /* The keys and values of layers that see all earlier tokens. */
    OC_WINDOW_CACHE, /* Those of layers with a sliding window. Pages that the window has left behind are freed. */
    OC_STATE_CACHE,  /* The states of recurrent layers, which are one page however long the sequence is. */
    OC_SOURCE_CACHE, /* The keys and values of an encoder's output. */
    OC_CACHE_KINDS
};

/* All the inputs that the entries may have. step.py describes them. */
enum {
    OC_INPUT_FULL_POOL,
    OC_INPUT_WINDOW_POOL,
    OC_INPUT_STATE_POOL,
    OC_INPUT_SOURCE_POOL,
    OC_INPUT_FULL_TABLES,
    OC_INPUT_WINDOW_TABLES,
    OC_INPUT_STATE_SLOTS,
    OC_INPUT_SOURCE_TABLES,
    OC_INPUT_TOKENS,
    OC_INPUT_POSITIONS,
    OC_INPUT_SEQUENCES,
    OC_INPUT_WANTED,
    OC_INPUT_SOURCES,
    OC_INPUT_SOURCE_LASTS,
    OC_INPUT_STARTS_LONG,
    OC_INPUT_UPTO,
    OC_INPUT_SOURCE_UPTO,
    OC_INPUT_SOURCE,
    OC_INPUTS
};

/* One input of an entry, with the name of its dynamic axis if it has one. A list of them ends with OC_INPUTS. */
typedef struct {
    int input;
    const char *axis;
} oc_entry_input;

/* The values of the public enum NAME_ending. */
enum { OC_GOES_ON, OC_END_TOKEN, OC_MAX_TOKENS, OC_CONTEXT_FULL, OC_STOP_STRING };

typedef struct {
    int64_t vocabulary_size, context_length;

    /* The entries. */
    const oc_entry_input *decode_inputs, *encode_inputs;
    int64_t max_rows, max_chunk; /* The most rows in a step, and the most that one sequence may have. */
    bool is_batched;             /* If not, a step takes one sequence. */
    int64_t max_source_tokens;   /* This is 0 unless an encoder takes the prompt. */
    int64_t source_features;     /* This is 0 unless an encoder takes so many floats. */
    int64_t source_positions;    /* The rows of the output of an encoder that takes floats. */
    int64_t encoder_width;

    /* The caches. A kind that the model lacks has pages of no bytes. */
    size_t page_bytes[OC_CACHE_KINDS];
    int64_t table_length[OC_CACHE_KINDS];
    int64_t window;
    int64_t rope_switch;       /* The length past which LongRoPE has other factors, or 0. */
    bool recomputes_at_switch; /* Whether a reply that passes it is computed anew, with those factors throughout. */

    /* The rules of the generation config. */
    int64_t start_token; /* With an encoder of tokens, the decoder begins with this. */
    int64_t min_length, max_length;
    bool renormalizes;
    const int64_t *forced_last, *suppressed, *suppressed_first;
    const int64_t *bad_words;     /* Each word is its length, and then its tokens. */
    oc_generate_options defaults; /* These are the generation config's, its temperature included. */
} oc_generator;

#endif
