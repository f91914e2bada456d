/* Kernels on boxes, which are (left, top, right, bottom). */
#ifndef OC_BOXES_H
#define OC_BOXES_H

#include "tile.h"

typedef struct {
    int64_t batches, rows, columns; /* A column for each box. */
    double threshold;
    oc_matrix_at *boxes;
    oc_finish *finish;
} oc_suppress_job;

/* Whether `box` overlaps any of `count` others too much. Those lie as five rows, `stride` apart: four sides and the area. */
OC_FUNCTION bool oc_overlaps(const float *box, const float *others, int64_t count, int64_t stride, float threshold) {
    const oc_vector zero = oc_splat(0);
    for (int64_t at = 0; at < count; at += OC_LANES) {
        oc_vector other[5];
        for (int row = 0; row < 5; row++) other[row] = oc_load(others + row * stride + at, oc_min(OC_LANES, count - at));
        const oc_vector width = oc_smaller(oc_splat(box[2]), other[2]) - oc_larger(oc_splat(box[0]), other[0]);
        const oc_vector height = oc_smaller(oc_splat(box[3]), other[3]) - oc_larger(oc_splat(box[1]), other[1]);
        /* Read back from memory, the product is rounded before the subtraction, as torchvision's is. */
        const volatile oc_vector common = oc_larger(width, zero) * oc_larger(height, zero);
        const oc_mask beaten = (common / (other[4] + box[4] - common) > threshold) & oc_first_lanes(count - at);
        if (oc_maximum_lanes(oc_select(beaten, oc_splat(1), zero)) > 0) return true;
    }
    return false;
}

/* The scratch holds the kept boxes, and then the result. */
OC_FUNCTION void oc_suppress_boxes(oc_frame *frame, const void *argument, int64_t task, float *scratch) {
    const oc_suppress_job *job = argument;
    const int64_t stride = oc_padded(job->columns);
    const float *boxes = job->boxes(frame, task);
    /* A float is above the threshold exactly if it is above the largest float that is not. */
    const float nearest = (float)job->threshold, threshold = nearest > job->threshold ? nextafterf(nearest, -INFINITY) : nearest;
    float *survives = scratch + 5 * stride;
    memset(survives, 0, (size_t)stride * sizeof(float));
    for (int64_t at = 0, kept = 0; at < job->columns; at++) {
        const float *sides = boxes + 4 * at;
        const volatile float area = (sides[2] - sides[0]) * (sides[3] - sides[1]);
        const float box[5] = {sides[0], sides[1], sides[2], sides[3], area};
        if (oc_overlaps(box, scratch, kept, stride, threshold)) continue;
        for (int row = 0; row < 5; row++) scratch[row * stride + kept] = box[row];
        survives[at] = 1;
        kept++;
    }
    job->finish(frame, &(oc_tile){survives, 0, 0, 0, 1, 0, job->columns});
}

OC_SHARED void oc_suppress(oc_frame *frame, oc_suppress_job *job) { frame->run(frame, oc_suppress_boxes, job, job->columns > 0, false); }

typedef struct {
    int64_t batches, rows, columns; /* Boxes, the bins of one, and channels. */
    int64_t height, width, bins_across, samples;
    double min_side;
    oc_matrix_at *image, *box; /* The image has its channels last. */
    oc_finish *finish;
} oc_roi_align_job;

/* How a box is sampled along one axis. */
typedef struct {
    float start, bin;
    int64_t samples, pixels;
} oc_box_axis;

OC_INLINE oc_box_axis oc_divide_side(const oc_roi_align_job *job, float start, float end, int64_t bins, int64_t pixels) {
    const float side = end - start < (float)job->min_side ? (float)job->min_side : end - start, bin = side / (float)bins;
    return (oc_box_axis){start, bin, job->samples > 0 ? job->samples : (int64_t)ceilf(bin), pixels};
}

/* The two pixels around a sample, and the second one's share. False if it is more than a pixel outside the image. */
OC_INLINE bool oc_pixels_around(oc_box_axis axis, int64_t bin, int64_t sample, int64_t *pixels, float *share) {
    const volatile float before = (float)bin * axis.bin;
    float at = axis.start + before + ((float)sample + 0.5f) * axis.bin / (float)axis.samples;
    if (!(at >= -1 && at <= (float)axis.pixels)) return false;
    at = at < 0 ? 0 : at;
    pixels[0] = oc_min((int64_t)at, axis.pixels - 1);
    pixels[1] = oc_min(pixels[0] + 1, axis.pixels - 1);
    *share = pixels[0] == pixels[1] ? 0 : at - (float)pixels[0];
    return true;
}

OC_FUNCTION void oc_align_box(oc_frame *frame, const void *argument, int64_t task, float *sums) {
    const oc_roi_align_job *job = argument;
    const float *box = job->box(frame, task), *image = job->image(frame, task);
    const int64_t channels = job->columns, padded = oc_padded(channels);
    const oc_box_axis down = oc_divide_side(job, box[1], box[3], job->rows / job->bins_across, job->height);
    const oc_box_axis across = oc_divide_side(job, box[0], box[2], job->bins_across, job->width);
    const float count = (float)oc_max(down.samples * across.samples, 1);
    for (int64_t bin = 0; bin < job->rows; bin++) {
        int64_t rows[2], columns[2];
        float lower, right;
        memset(sums, 0, (size_t)padded * sizeof(float));
        for (int64_t y = 0; y < down.samples; y++) {
            if (!oc_pixels_around(down, bin / job->bins_across, y, rows, &lower)) continue;
            for (int64_t x = 0; x < across.samples; x++) {
                if (!oc_pixels_around(across, bin % job->bins_across, x, columns, &right)) continue;
                const float shares[4] = {(1 - lower) * (1 - right), (1 - lower) * right, lower * (1 - right), lower * right};
                for (int64_t channel = 0; channel < channels; channel += OC_LANES) {
                    oc_vector sum = oc_splat(0);
                    for (int corner = 0; corner < 4; corner++) {
                        const float *pixel = image + (rows[corner / 2] * job->width + columns[corner % 2]) * channels;
                        sum += shares[corner] * oc_load(pixel + channel, oc_min(OC_LANES, channels - channel));
                    }
                    oc_store(sums + channel, oc_load(sums + channel, OC_LANES) + sum, OC_LANES);
                }
            }
        }
        for (int64_t channel = 0; channel < padded; channel++) sums[channel] /= count;
        job->finish(frame, &(oc_tile){sums, 0, task, bin, 1, 0, channels});
    }
}

OC_SHARED void oc_roi_align(oc_frame *frame, oc_roi_align_job *job) { frame->run(frame, oc_align_box, job, job->batches, true); }

#endif
