/* Lays out the rows of a step as the inputs of the entry `decode`, and runs the entries. */
#ifndef OC_BATCH_H
#define OC_BATCH_H

#include "request.h"

/* The rows that one beam has in a step. They follow the tokens that its sequence has computed. */
typedef struct {
    oc_request *request;
    oc_beam *beam;
    int64_t rows; /* These include the guesses. */
    int64_t guesses;
    bool ends_at_checkpoint;
} oc_span;

typedef struct {
    oc_span spans[OC_MAX_ROWS];
    int64_t span_count, rows;

    /* The memory of the inputs and of the logits. */
    int64_t tokens[OC_MAX_ROWS], positions[OC_MAX_ROWS], sequences[OC_MAX_ROWS], wanted[OC_MAX_ROWS];
    int64_t state_slots[OC_MAX_ROWS], sources[OC_MAX_ROWS], source_lasts[OC_MAX_ROWS];
    bool starts_long[OC_MAX_ROWS];
    int32_t *tables[OC_CACHE_KINDS];
    bool *unread; /* This is given for the inputs of which only the length is read. */
    float *logits;
    int64_t logits_capacity;
} oc_batch;

/* An input's address, and the length of its dynamic axis. */
typedef struct {
    void *data;
    int64_t length;
} oc_argument;

OC_FUNCTION bool oc_allocate_batch(oc_batch *batch, const oc_generator *model) {
    batch->unread = calloc((size_t)oc_max(model->context_length, model->max_source_tokens), 1);
    bool is_whole = batch->unread != NULL;
    for (int kind = 0; is_whole && kind < OC_CACHE_KINDS; kind++) {
        if (model->table_length[kind] == 0) continue;
        batch->tables[kind] = calloc((size_t)(OC_MAX_ROWS * model->table_length[kind]), sizeof(int32_t));
        is_whole = batch->tables[kind] != NULL;
    }
    return is_whole;
}

OC_FUNCTION void oc_free_batch(oc_batch *batch) {
    for (int kind = 0; kind < OC_CACHE_KINDS; kind++) free(batch->tables[kind]);
    free(batch->unread);
    free(batch->logits);
}

/* Return how many of a span's last rows have their logits computed. None do in the middle of a prompt. */
OC_INLINE int64_t oc_wanted_rows(const oc_span *span) {
    const oc_sequence *sequence = span->beam->sequence;
    return oc_max(sequence->computed + span->rows - sequence->length + 1, 0);
}

/* Run an entry on those of the arguments that it takes. Its one output is written to `output`. */
OC_FUNCTION int oc_run_on_arguments(oc_context *context, const char *entry, const oc_entry_input *inputs,
                                    const oc_argument *arguments, void *output) {
    void *buffers[OC_INPUTS + 1];
    int count = 0;
    for (; inputs[count].input != OC_INPUTS; count++) {
        const oc_argument *argument = &arguments[inputs[count].input];
        const int status = inputs[count].axis ? oc_set_size(context, inputs[count].axis, argument->length) : OC_OK;
        if (status != OC_OK) return status;
        buffers[count] = argument->data;
    }
    buffers[count] = output;
    return oc_run_named(context, entry, buffers);
}

/* Run the encoder, which writes the source's keys and values to its pages. Its output is not needed. */
OC_FUNCTION int oc_run_encoder(oc_context *context, const oc_caches *caches, oc_batch *batch,
                               const oc_encoded *encoded) {
    const oc_source *source = &encoded->source;
    float *hidden = malloc((size_t)(source->positions * caches->model->encoder_width) * sizeof(float));
    if (!hidden) return oc_refuse(context, OC_OUT_OF_MEMORY, "cannot allocate memory for the encoder's output");
    memcpy(batch->tables[OC_SOURCE_CACHE], encoded->pages, (size_t)oc_pages_for(source->positions) * sizeof(int32_t));
    const oc_argument arguments[OC_INPUTS] = {
        [OC_INPUT_SOURCE] = {source->bytes, source->positions},
        [OC_INPUT_SOURCE_POOL] = {caches->pools[OC_SOURCE_CACHE].pages, caches->pools[OC_SOURCE_CACHE].capacity},
        [OC_INPUT_SOURCE_TABLES] = {batch->tables[OC_SOURCE_CACHE], 0},
    };
    const int status = oc_run_on_arguments(context, "encode", caches->model->encode_inputs, arguments, hidden);
    free(hidden);
    return status;
}

OC_FUNCTION void oc_fill_table(const oc_generator *model, oc_batch *batch, int kind, int64_t table,
                               const int32_t *pages, int64_t tokens) {
    if (!batch->tables[kind]) return;
    memcpy(batch->tables[kind] + table * model->table_length[kind], pages,
           (size_t)oc_pages_for(tokens) * sizeof *pages);
}

/* Run `decode` on the spans. The logits of their wanted rows are left in the batch, in order. */
OC_FUNCTION int oc_run_decoder(oc_context *context, const oc_caches *caches, oc_batch *batch) {
    const oc_generator *model = caches->model;
    int64_t row = 0, wanted = 0, longest = 0, longest_source = 0, source_table = 0;
    for (int64_t table = 0; table < batch->span_count; table++) {
        const oc_span *span = &batch->spans[table];
        const oc_sequence *sequence = span->beam->sequence;
        const oc_encoded *encoded = sequence->encoded;
        const int64_t end = sequence->computed + span->rows;
        for (int kind = OC_FULL_CACHE; kind <= OC_WINDOW_CACHE; kind++)
            oc_fill_table(model, batch, kind, table, sequence->pages[kind], end);
        /* Beams have one table for their source, so that the kernel reads it once for all of them. */
        if (encoded && (table == 0 || encoded != span[-1].beam->sequence->encoded)) {
            oc_fill_table(model, batch, OC_SOURCE_CACHE, source_table = table, encoded->pages,
                          encoded->source.positions);
            longest_source = oc_max(longest_source, encoded->source.positions);
        }
        for (int64_t position = sequence->computed; position < end; position++, row++) {
            batch->tokens[row] = sequence->tokens[position];
            batch->positions[row] = position;
            batch->sequences[row] = table;
            batch->state_slots[row] = sequence->state;
            batch->sources[row] = source_table;
            batch->source_lasts[row] = encoded ? encoded->source.positions - 1 : 0;
            batch->starts_long[row] = sequence->starts_long;
            if (position >= sequence->length - 1) batch->wanted[wanted++] = row;
        }
        longest = oc_max(longest, end);
    }
    if (wanted == 0) batch->wanted[wanted++] = 0; /* The entry gives the logits of at least one row. */
    if (wanted > batch->logits_capacity) {
        free(batch->logits);
        batch->logits = malloc((size_t)(wanted * model->vocabulary_size) * sizeof(float));
        batch->logits_capacity = batch->logits ? wanted : 0;
        if (!batch->logits) return oc_refuse(context, OC_OUT_OF_MEMORY, "cannot allocate memory for logits; free some");
    }

    oc_argument arguments[OC_INPUTS] = {
        [OC_INPUT_FULL_TABLES] = {batch->tables[OC_FULL_CACHE], 0},
        [OC_INPUT_WINDOW_TABLES] = {batch->tables[OC_WINDOW_CACHE], 0},
        [OC_INPUT_SOURCE_TABLES] = {batch->tables[OC_SOURCE_CACHE], 0},
        [OC_INPUT_STATE_SLOTS] = {batch->state_slots, row},
        [OC_INPUT_TOKENS] = {batch->tokens, row},
        [OC_INPUT_POSITIONS] = {batch->positions, row},
        [OC_INPUT_SEQUENCES] = {batch->sequences, row},
        [OC_INPUT_WANTED] = {batch->wanted, wanted},
        [OC_INPUT_SOURCES] = {batch->sources, row},
        [OC_INPUT_SOURCE_LASTS] = {batch->source_lasts, row},
        [OC_INPUT_STARTS_LONG] = {batch->starts_long, row},
        [OC_INPUT_UPTO] = {batch->unread, oc_max(longest - row + 1, 1)},
        [OC_INPUT_SOURCE_UPTO] = {batch->unread, longest_source},
    };
    for (int kind = 0; kind < OC_CACHE_KINDS; kind++)
        arguments[OC_INPUT_FULL_POOL + kind] = (oc_argument){caches->pools[kind].pages, caches->pools[kind].capacity};
    return oc_run_on_arguments(context, "decode", model->decode_inputs, arguments, batch->logits);
}

#endif
