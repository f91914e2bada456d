/* Links two opcarve builds into one program, and feeds one's output to the other. */
#include <stdio.h>
#include <stdlib.h>

#include "encoder.h"
#include "scorer.h"

static int score(encoder_context *encoder, scorer_context *scorer, const int64_t *tokens, int count) {
    float vector[ENCODER_OUTPUT_COUNT], scores[SCORER_OUTPUT_COUNT];
    if (encoder_set_size(encoder, "tokens:1", count) != ENCODER_OK ||
        encoder_run(encoder, tokens, vector) != ENCODER_OK) {
        fprintf(stderr, "%s\n", encoder_last_error(encoder));
        return 2;
    }
    if (scorer_run(scorer, vector, scores) != SCORER_OK) {
        fprintf(stderr, "%s\n", scorer_last_error(scorer));
        return 2;
    }
    for (int index = 0; index < SCORER_OUTPUT_COUNT; index++) printf("%.9g\n", scores[index]);
    return 0;
}

int main(int argc, char **argv) {
    int64_t tokens[64];
    const int count = argc - 3;
    if (count < 1 || count > 64) {
        fprintf(stderr, "usage: %s encoder.weights scorer.weights TOKEN...   (1 to 64 tokens)\n", argv[0]);
        return 2;
    }
    for (int index = 0; index < count; index++) tokens[index] = strtoll(argv[3 + index], NULL, 10);

    encoder_context *encoder;
    scorer_context *scorer;
    const encoder_status encoder_result = encoder_open(&encoder, argv[1], /*threads=*/0);
    const scorer_status scorer_result = scorer_open(&scorer, argv[2], /*threads=*/1);
    if (encoder_result != ENCODER_OK) fprintf(stderr, "%s: %s\n", argv[1], encoder_status_text(encoder_result));
    if (scorer_result != SCORER_OK) fprintf(stderr, "%s: %s\n", argv[2], scorer_status_text(scorer_result));
    const int code = encoder && scorer ? score(encoder, scorer, tokens, count) : 2;
    encoder_close(encoder);
    scorer_close(scorer);
    return code;
}
