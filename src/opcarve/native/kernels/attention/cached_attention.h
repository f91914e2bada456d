/* Attention over a paged KV cache, for rows that each have their own sequence and range of keys.
 *
 * It is batch-invariant: a row's result depends on its own query and keys alone. The keys are cut into segments at
 * fixed positions. Each segment gives a partial softmax, as in FlashAttention, and those are merged first to last. So
 * prefill, decoding, and a long sequence that threads share all round alike.
 *
 * In a page, each KV head has its keys as [depth][OC_PAGE_TOKENS], and then its values as [OC_PAGE_TOKENS][columns]. */
#ifndef OC_CACHED_ATTENTION_H
#define OC_CACHED_ATTENTION_H

#include "cached_tiles.h"

enum {
    OC_PAGE_TOKENS = 64,      /* This is a whole number of tiles on every instruction set. */
    OC_SEGMENT_KEYS = 256,    /* This is a whole number of pages. */
    OC_BLOCK_QUERIES = 24,    /* A block has as many rows as give about this many queries for one KV head. */
    OC_SHARED_PARTIALS = 192, /* The partial softmaxes that there is room for when threads share a sequence. */
};

/* The keys that a row attends to are those of `sequence` from `first` up to `end`. */
typedef struct {
    int64_t sequence, first, end;
} oc_key_span;

typedef struct {
    int64_t batches, rows, columns; /* Query heads, rows, and the length of a value. */
    int64_t depth;                  /* The length of a key. */
    int64_t group;                  /* This many neighbouring query heads share a KV head. */
    int64_t element_bytes;
    oc_cached_tiles *tiles;
    oc_row_at *query;    /* The queries are already scaled. */
    oc_row_at *page;     /* It takes a row and the number of a page in that row's sequence. */
    oc_matrix_at *spans; /* There is an oc_key_span for each row. */
    oc_matrix_at *sinks; /* It gives a head's attention sink, a score that has no value. It may be null. */
    oc_finish *adjust;   /* It caps a tile of scores and adds their bias, and may be null. */
    oc_finish *finish;
    /* The driver sets the rest. A block is neighbouring rows of one sequence. */
    int64_t blocks;
    const int64_t *block_starts;
} oc_cached_attention_job;

/* The queries of one block that share a KV head. Query q is member q % group of the group, in row q / group. */
typedef struct {
    int64_t kv_head, first_row, count;
    const oc_key_span *spans; /* They start at the first row. */
    int64_t first, end;       /* The keys that any of the queries sees. */
} oc_query_block;

/* A query's partial softmax is its largest score, the total of its weights, and the sums of its weighted values. */
enum { OC_CACHED_MAXIMUM, OC_CACHED_TOTAL, OC_CACHED_SUMS = OC_PANEL };

OC_INLINE int64_t oc_partial_stride(const oc_cached_attention_job *job) {
    return OC_CACHED_SUMS + oc_ceil_divide(job->columns, OC_PAGE_TOKENS) * OC_PAGE_TOKENS;
}

OC_INLINE int64_t oc_start_of(int64_t key, int64_t unit) { return key & -unit; }

OC_FUNCTION oc_query_block oc_queries_of(oc_frame *frame, const oc_cached_attention_job *job, int64_t block,
                                         int64_t kv_head) {
    const int64_t first_row = job->block_starts[block];
    const int64_t rows = job->block_starts[block + 1] - first_row;
    const oc_key_span *spans = (const oc_key_span *)job->spans(frame, 0) + first_row;
    oc_query_block queries = {kv_head, first_row, rows * job->group, spans, spans->first, spans->end};
    for (int64_t row = 1; row < rows; row++) {
        queries.first = oc_min(queries.first, spans[row].first);
        queries.end = oc_max(queries.end, spans[row].end);
    }
    return queries;
}

/* One segment of a block's keys. Keys count from the segment's start. */
typedef struct {
    const oc_cached_attention_job *job;
    int64_t first, end;
    /* The KV head's part of each page that holds a visible key. The one after the last is where to prefetch. */
    const char *pages[OC_SEGMENT_KEYS / OC_PAGE_TOKENS + 1];
} oc_segment;

/* Computes the scores of all the queries, for every tile of keys that any of them sees. */
OC_INLINE void oc_score_segment(const oc_segment *segment, const float *const *queries, int64_t count, float *scores) {
    enum { TILE_KEYS = OC_CACHED_VECTORS * OC_LANES };
    const oc_cached_attention_job *job = segment->job;
    oc_cached_product product = {
        .depth = job->depth, .step_bytes = OC_PAGE_TOKENS * job->element_bytes, .sums_stride = OC_SEGMENT_KEYS};
    const char *const first_values = segment->pages[segment->first / OC_PAGE_TOKENS] + job->depth * product.step_bytes;
    for (int64_t key = oc_start_of(segment->first, TILE_KEYS); key < segment->end; key += TILE_KEYS) {
        const int64_t page = key / OC_PAGE_TOKENS;
        const char *next = (page + 1) * OC_PAGE_TOKENS < segment->end ? segment->pages[page + 1] : first_values;
        product.right = segment->pages[page] + key % OC_PAGE_TOKENS * job->element_bytes;
        product.prefetch_distance = (intptr_t)((uintptr_t)next - (uintptr_t)segment->pages[page]);
        for (int64_t query = 0; query < count; query++) {
            OC_UNROLLED_FOR (int lane = 0; lane < TILE_KEYS; lane += OC_LANES)
                oc_store(scores + query * OC_SEGMENT_KEYS + key + lane, oc_splat(0), OC_LANES);
        }
        for (int64_t query = 0, height; query < count; query += height) {
            height = oc_cached_tile_height(count - query);
            product.rows = queries + query;
            product.sums = scores + query * OC_SEGMENT_KEYS + key;
            job->tiles(&product, height);
        }
    }
}

/* Adds the values from `first` up to `end`, times their weights, to the partial softmaxes of a tile of queries. */
OC_SHARED void oc_weigh_values(const oc_segment *segment, const float *const *weights, float *partials, int64_t height,
                               int64_t first, int64_t end) {
    const oc_cached_attention_job *job = segment->job;
    const int64_t keys_bytes = job->depth * OC_PAGE_TOKENS * job->element_bytes;
    oc_cached_product product = {
        .rows = weights, .step_bytes = job->columns * job->element_bytes, .sums_stride = oc_partial_stride(job)};
    for (int64_t key = first; key < end; key += product.depth) {
        const int64_t page = key / OC_PAGE_TOKENS;
        const char *values = segment->pages[page] + keys_bytes;
        const bool is_last_page = (page + 1) * OC_PAGE_TOKENS >= segment->end;
        const char *next = segment->pages[page + 1] + (is_last_page ? 0 : keys_bytes);
        product.prefetch_distance = (intptr_t)((uintptr_t)next - (uintptr_t)values);
        product.offset = key;
        product.depth = oc_min(end, (page + 1) * OC_PAGE_TOKENS) - key;
        for (int64_t column = 0; column < job->columns; column += OC_CACHED_VECTORS * OC_LANES) {
            product.right = values + key % OC_PAGE_TOKENS * product.step_bytes + column * job->element_bytes;
            product.sums = partials + OC_CACHED_SUMS + column;
            job->tiles(&product, height);
        }
    }
}

/* Weighs the values for a tile of queries. Keys that only some of them see are taken a query at a time, since a weight
 * of zero would not hide a value that has overflowed. */
OC_INLINE void oc_weigh_tile(const oc_segment *segment, const float *const *weights, float *partials, int64_t height,
                             const int64_t *firsts, const int64_t *ends) {
    const int64_t stride = oc_partial_stride(segment->job);
    int64_t common_first = firsts[0], common_end = ends[0];
    for (int64_t query = 1; query < height; query++) {
        common_first = oc_max(common_first, firsts[query]);
        common_end = oc_min(common_end, ends[query]);
    }
    common_end = oc_max(common_end, common_first);
    for (int64_t query = 0; query < height; query++)
        if (firsts[query] < common_first)
            oc_weigh_values(segment, weights + query, partials + query * stride, 1, firsts[query],
                            oc_min(common_first, ends[query]));
    oc_weigh_values(segment, weights, partials, height, common_first, common_end);
    for (int64_t query = 0; query < height; query++)
        if (common_end < ends[query])
            oc_weigh_values(segment, weights + query, partials + query * stride, 1, common_end, ends[query]);
}

/* Writes each query's partial softmax over the segment that begins at the key `start`. */
OC_SHARED void oc_attend_segment(oc_frame *frame, const oc_cached_attention_job *job, const oc_query_block *block,
                                 int64_t start, float *scores, float *partials) {
    const int64_t count = block->count, stride = oc_partial_stride(job);
    const int64_t head_offset = block->kv_head * (job->depth + job->columns) * OC_PAGE_TOKENS * job->element_bytes;
    oc_segment segment = {job, oc_max(block->first - start, 0), oc_min(block->end - start, OC_SEGMENT_KEYS), {0}};
    for (int64_t page = segment.first / OC_PAGE_TOKENS; page <= oc_ceil_divide(segment.end, OC_PAGE_TOKENS); page++) {
        const int64_t key = oc_min(start + page * OC_PAGE_TOKENS, block->end - 1);
        segment.pages[page] = (const char *)job->page(frame, block->first_row, key / OC_PAGE_TOKENS) + head_offset;
    }

    const float *rows[count];
    int64_t firsts[count], ends[count];
    for (int64_t query = 0, row = 0; query < count; row++)
        for (int64_t member = 0; member < job->group; member++, query++) {
            rows[query] = job->query(frame, block->kv_head * job->group + member, block->first_row + row);
            firsts[query] = oc_min(oc_max(block->spans[row].first - start, 0), segment.end);
            ends[query] = oc_max(oc_min(block->spans[row].end - start, segment.end), firsts[query]);
        }
    oc_score_segment(&segment, rows, count, scores);

    /* All the maxima come first, since a short row's exponentials would wait for its maximum. */
    memset(partials, 0, (size_t)(count * stride) * sizeof(float));
    for (int64_t query = 0; query < count; query++) {
        if (firsts[query] == ends[query]) continue;
        float *row = scores + query * OC_SEGMENT_KEYS;
        const int64_t aligned = oc_start_of(firsts[query], OC_PANEL);
        if (job->adjust)
            job->adjust(frame, &(oc_tile){.values = row + aligned,
                                          .batch = block->kv_head * job->group + query % job->group,
                                          .row = block->first_row + query / job->group,
                                          .rows = 1,
                                          .column = start + aligned,
                                          .columns = ends[query] - aligned});
        partials[query * stride + OC_CACHED_MAXIMUM] = oc_visible_maximum(row, aligned, firsts[query], ends[query]);
    }
    for (int64_t query = 0; query < count; query++) {
        float *row = scores + query * OC_SEGMENT_KEYS, *partial = partials + query * stride;
        if (firsts[query] < ends[query])
            partial[OC_CACHED_TOTAL] = oc_scores_to_weights(row, oc_start_of(firsts[query], OC_PANEL), ends[query], 0,
                                                            partial[OC_CACHED_MAXIMUM]);
        rows[query] = row;
    }
    for (int64_t query = 0, height; query < count; query += height) {
        height = oc_cached_tile_height(count - query);
        oc_weigh_tile(&segment, rows + query, partials + query * stride, height, firsts + query, ends + query);
    }
}

/* Starts each query's running softmax, which has only its sink so far. */
OC_FUNCTION void oc_begin_softmax(oc_frame *frame, const oc_cached_attention_job *job, const oc_query_block *block,
                                  float *running) {
    const int64_t stride = oc_partial_stride(job);
    memset(running, 0, (size_t)(block->count * stride) * sizeof(float));
    for (int64_t query = 0; query < block->count; query++, running += stride) {
        const float *sink = job->sinks ? job->sinks(frame, block->kv_head * job->group + query % job->group) : NULL;
        running[OC_CACHED_MAXIMUM] = sink ? *sink : -INFINITY;
        running[OC_CACHED_TOTAL] = sink ? 1 : 0;
    }
}

/* Returns exp(score - maximum), without a call in the two commonest cases. */
OC_INLINE float oc_rescaling(float score, float maximum) {
    return score == maximum ? 1 : score == -INFINITY ? 0 : expf(score - maximum);
}

/* Adds the partial softmaxes of the next segment to the running ones. */
OC_SHARED void oc_merge_partials(const oc_cached_attention_job *job, int64_t count, float *running,
                                 const float *partials) {
    const int64_t stride = oc_partial_stride(job);
    for (int64_t query = 0; query < count; query++, running += stride, partials += stride) {
        if (partials[OC_CACHED_TOTAL] == 0) continue;
        const float earlier = running[OC_CACHED_MAXIMUM], later = partials[OC_CACHED_MAXIMUM];
        const float maximum = later > earlier ? later : earlier;
        const float earlier_factor = oc_rescaling(earlier, maximum), later_factor = oc_rescaling(later, maximum);
        running[OC_CACHED_MAXIMUM] = maximum;
        running[OC_CACHED_TOTAL] = running[OC_CACHED_TOTAL] * earlier_factor + partials[OC_CACHED_TOTAL] * later_factor;
        for (int64_t column = OC_CACHED_SUMS; column < OC_CACHED_SUMS + job->columns; column += OC_LANES) {
            const oc_vector added = oc_load(partials + column, OC_LANES) * later_factor;
            oc_store(running + column, oc_load(running + column, OC_LANES) * earlier_factor + added, OC_LANES);
        }
    }
}

/* Divides each query's sums by its total, and hands them to the epilogue. A query that sees nothing gets zeros. */
OC_SHARED void oc_finish_softmax(oc_frame *frame, const oc_cached_attention_job *job, const oc_query_block *block,
                                 float *running) {
    const int64_t stride = oc_partial_stride(job);
    for (int64_t query = 0; query < block->count; query++) {
        const float total = running[query * stride + OC_CACHED_TOTAL];
        oc_scale_row(running + query * stride + OC_CACHED_SUMS, job->columns, 0, total == 0 ? 0 : 1 / total);
    }
    for (int64_t member = 0; member < job->group; member++)
        job->finish(frame, &(oc_tile){.values = running + member * stride + OC_CACHED_SUMS,
                                      .stride = job->group * stride,
                                      .batch = block->kv_head * job->group + member,
                                      .row = block->first_row,
                                      .rows = block->count / job->group,
                                      .columns = job->columns});
}

/* Computes one block for one KV head. The scratch holds its scores, and its partial and its running softmaxes. */
OC_FUNCTION void oc_attend_cached_block(oc_frame *frame, const void *argument, int64_t task, float *scratch) {
    const oc_cached_attention_job *job = argument;
    const oc_query_block block = oc_queries_of(frame, job, task % job->blocks, task / job->blocks);
    float *partials = scratch + block.count * OC_SEGMENT_KEYS;
    float *running = partials + block.count * oc_partial_stride(job);
    oc_begin_softmax(frame, job, &block, running);
    for (int64_t start = oc_start_of(block.first, OC_SEGMENT_KEYS); start < block.end; start += OC_SEGMENT_KEYS) {
        oc_attend_segment(frame, job, &block, start, scratch, partials);
        oc_merge_partials(job, block.count, running, partials);
    }
    oc_finish_softmax(frame, job, &block, running);
}

/* A wave is some segments of the only block, which threads share. Its tasks go by KV head, and then by segment. */
typedef struct {
    const oc_cached_attention_job *job;
    int64_t start, segments;
    float *partials;
} oc_segment_wave;

OC_FUNCTION void oc_attend_in_wave(oc_frame *frame, const void *argument, int64_t task, float *scratch) {
    const oc_segment_wave *wave = argument;
    const oc_query_block block = oc_queries_of(frame, wave->job, 0, task / wave->segments);
    float *partials = wave->partials + task * block.count * oc_partial_stride(wave->job);
    oc_attend_segment(frame, wave->job, &block, wave->start + task % wave->segments * OC_SEGMENT_KEYS, scratch,
                      partials);
}

/* Computes the only block in waves, as in flash decoding. This is itself a task on the calling thread, because only a
 * task is given scratch: all threads leave their partial softmaxes in that thread's, after its scores. */
OC_FUNCTION void oc_attend_in_waves(oc_frame *frame, const void *argument, int64_t task, float *scratch) {
    const oc_cached_attention_job *job = argument;
    const int64_t kv_heads = job->batches / job->group;
    oc_query_block block = oc_queries_of(frame, job, 0, 0);
    const int64_t block_floats = block.count * oc_partial_stride(job);
    float *running = scratch + block.count * OC_SEGMENT_KEYS;
    for (block.kv_head = 0; block.kv_head < kv_heads; block.kv_head++)
        oc_begin_softmax(frame, job, &block, running + block.kv_head * block_floats);
    oc_segment_wave wave = {job, oc_start_of(block.first, OC_SEGMENT_KEYS), 0, running + kv_heads * block_floats};
    for (; wave.start < block.end; wave.start += wave.segments * OC_SEGMENT_KEYS) {
        wave.segments = oc_min(OC_SHARED_PARTIALS / (kv_heads * block.count) - 1,
                               oc_ceil_divide(block.end - wave.start, OC_SEGMENT_KEYS));
        frame->run(frame, oc_attend_in_wave, &wave, kv_heads * wave.segments, true);
        for (int64_t part = 0; part < kv_heads * wave.segments; part++)
            oc_merge_partials(job, block.count, running + part / wave.segments * block_floats,
                              wave.partials + part * block_floats);
    }
    for (block.kv_head = 0; block.kv_head < kv_heads; block.kv_head++)
        oc_finish_softmax(frame, job, &block, running + block.kv_head * block_floats);
}

OC_SHARED void oc_cached_attention(oc_frame *frame, oc_cached_attention_job *job) {
    const oc_key_span *spans = job->spans(frame, 0);
    const int64_t kv_heads = job->batches / job->group, max_rows = oc_max(1, OC_BLOCK_QUERIES / job->group);
    int64_t block_starts[job->rows + 1], blocks = 0, keys = 0;
    for (int64_t row = 0; row < job->rows; row++) {
        if (row == 0 || spans[row].sequence != spans[row - 1].sequence || row - block_starts[blocks - 1] == max_rows)
            block_starts[blocks++] = row;
        keys += spans[row].end - spans[row].first;
    }
    block_starts[blocks] = job->rows;
    job->blocks = blocks;
    job->block_starts = block_starts;

    /* The KV heads of a single block are too few to keep the threads equally busy, unless they divide evenly. */
    const bool has_room_for_waves = 3 * job->rows * job->batches <= OC_SHARED_PARTIALS;
    if (blocks == 1 && kv_heads % frame->threads && has_room_for_waves && keys > job->rows * OC_SEGMENT_KEYS) {
        frame->run(frame, oc_attend_in_waves, job, 1, false);
        return;
    }
    /* Waiting for memory takes several times as long as the arithmetic. */
    const double work = 4 * (double)job->batches * (double)keys * (double)(job->depth + job->columns);
    frame->run(frame, oc_attend_cached_block, job, blocks * kv_heads, work > (double)OC_WORTH_SHARING * OC_LANES);
}

#endif
