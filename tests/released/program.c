/* A user's program, written against commit 6c9e55b. It must never need a change. */
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

static void show(const float *values, int count) {
    for (int each = 0; each < count; each++) {
        uint32_t bits;
        memcpy(&bits, &values[each], sizeof bits);
        printf("%08x%c", bits, each + 1 < count ? ' ' : '\n');
    }
}

static void count_step(void *user, int step, void *const *buffers) { assert(buffers && step == (*(int *)user)++); }

int main(int argc, char **argv) {
    const int64_t ids[] = {9, 0, 4};
    const float offset[MODEL_OFFSET_COUNT] = {0.5f, -1, 2, 0.25f};
    float rows[3 * 4], twice[MODEL_TWICE_COUNT];
    int64_t shape[2];
    int rank, steps = 0;
    model_context *context;

    assert(argc == 2 && strlen(model_identity()) == 32);
    assert(model_open(&context, "absent", 1) == MODEL_WEIGHTS_UNREADABLE && !context);
    assert(strstr(model_status_text(MODEL_WEIGHTS_UNREADABLE), "cannot be read"));
    assert(model_open_at_level(&context, argv[1], 2, 2) == MODEL_OK && model_cpu_level(context) == 2);
    assert(model_set_size(context, "ids:0", 3) == MODEL_OK);
    assert(model_output_shape(context, "rows", shape, &rank) == MODEL_OK && rank == 2 && shape[0] == 3 && shape[1] == 4);
    assert(model_run(context, ids, offset, rows, twice) == MODEL_OK);
    show(rows, 12);
    model_observe(context, count_step, &steps);
    assert(model_run_buffers(context, (void *[]){(void *)ids, (void *)offset, rows, twice}) == MODEL_OK && steps > 0);
    show(rows, 12);
    assert(model_set_size(context, "ids:0", 9) == MODEL_BAD_SIZE);
    puts(model_last_error(context));
    model_close(context);

    static _Alignas(64) char weights[1 << 16];
    FILE *file = fopen(argv[1], "rb");
    assert(model_open_memory(&context, weights, fread(weights, 1, sizeof weights, file), 0) == MODEL_OK);
    fclose(file);
    assert(model_set_size(context, "ids:0", 1) == MODEL_OK && model_run(context, ids, offset, rows, twice) == MODEL_OK);
    assert(model_reset(context) == MODEL_OK && model_run(context, ids, offset, rows, twice) == MODEL_OK);
    show(rows, 4);
    show(twice, 4);
    model_close(context);
    return 0;
}
