/* Non-maximum suppression and RoIAlign, as torchvision computes them.
 *
 * Suppression compares each box with a vector of kept boxes at a time, on one thread. RoIAlign gives each box a
 * task, and goes by vectors along the channels. */
#ifndef OC_BOXES_H
#define OC_BOXES_H

#include "tile.h"

/* The fields of a box. The inputs have the four sides, and suppression adds the area. */
enum { OC_BOX_LEFT, OC_BOX_TOP, OC_BOX_RIGHT, OC_BOX_BOTTOM, OC_BOX_AREA, OC_BOX_FIELDS, OC_BOX_SIDES = OC_BOX_AREA };

typedef struct {
    int64_t batches, rows, columns; /* There is a column for each box. */
    double threshold;
    oc_matrix_at *boxes;
    oc_finish *finish;
} oc_suppress_job;

/* Returns whether `box` overlaps any of `count` others too much. Those lie as a row for each field, `stride` apart. */
OC_FUNCTION bool oc_overlaps(const float *box, const float *others, int64_t count, int64_t stride, float threshold) {
    const oc_vector zero = oc_splat(0);
    for (int64_t index = 0; index < count; index += OC_LANES) {
        oc_vector other[OC_BOX_FIELDS];
        for (int row = 0; row < OC_BOX_FIELDS; row++)
            other[row] = oc_load(others + row * stride + index, oc_min(OC_LANES, count - index));
        const oc_vector width = oc_smaller(oc_splat(box[OC_BOX_RIGHT]), other[OC_BOX_RIGHT]) -
                                oc_larger(oc_splat(box[OC_BOX_LEFT]), other[OC_BOX_LEFT]);
        const oc_vector height = oc_smaller(oc_splat(box[OC_BOX_BOTTOM]), other[OC_BOX_BOTTOM]) -
                                 oc_larger(oc_splat(box[OC_BOX_TOP]), other[OC_BOX_TOP]);
        /* Read back from memory, the product is rounded before the subtraction, as torchvision's is. */
        const volatile oc_vector intersection = oc_larger(width, zero) * oc_larger(height, zero);
        const oc_mask suppressed = (intersection / (other[OC_BOX_AREA] + box[OC_BOX_AREA] - intersection) > threshold) &
                                   oc_first_lanes(count - index);
        if (oc_maximum_lanes(oc_select(suppressed, oc_splat(1), zero)) > 0) return true;
    }
    return false;
}

/* The scratch holds the kept boxes, and then the result. */
OC_FUNCTION void oc_suppress_task(oc_frame *frame, const void *argument, int64_t task, float *scratch) {
    const oc_suppress_job *job = argument;
    const int64_t stride = oc_padded(job->columns);
    const float *boxes = job->boxes(frame, task);
    /* A float is above the threshold exactly if it is above the largest float that is not. */
    const float nearest = (float)job->threshold;
    const float threshold = nearest > job->threshold ? nextafterf(nearest, -INFINITY) : nearest;
    float *survives = scratch + OC_BOX_FIELDS * stride;
    memset(survives, 0, (size_t)stride * sizeof(float));
    for (int64_t index = 0, kept = 0; index < job->columns; index++) {
        const float *sides = boxes + OC_BOX_SIDES * index;
        const volatile float area =
            (sides[OC_BOX_RIGHT] - sides[OC_BOX_LEFT]) * (sides[OC_BOX_BOTTOM] - sides[OC_BOX_TOP]);
        const float box[OC_BOX_FIELDS] = {sides[0], sides[1], sides[2], sides[3], area};
        if (oc_overlaps(box, scratch, kept, stride, threshold)) continue;
        for (int row = 0; row < OC_BOX_FIELDS; row++) scratch[row * stride + kept] = box[row];
        survives[index] = 1;
        kept++;
    }
    job->finish(frame, &(oc_tile){.values = survives, .rows = 1, .columns = job->columns});
}

OC_SHARED void oc_suppress(oc_frame *frame, oc_suppress_job *job) {
    frame->run(frame, oc_suppress_task, job, job->columns > 0, false);
}

typedef struct {
    int64_t batches, rows, columns; /* Boxes, the bins of one, and channels. */
    int64_t height, width, bins_across, samples;
    double min_side;
    oc_matrix_at *image, *box; /* The image has its channels last. */
    oc_finish *finish;
} oc_roi_align_job;

/* The sampling of a box along one axis. */
typedef struct {
    float start, bin;        /* Where the box starts, and the length of one bin. */
    int64_t samples, pixels; /* The samples in a bin, and the length of the image. */
} oc_box_axis;

OC_INLINE oc_box_axis oc_sample_side(const oc_roi_align_job *job, float start, float end, int64_t bins,
                                     int64_t pixels) {
    const float side = end - start < (float)job->min_side ? (float)job->min_side : end - start;
    const float bin = side / (float)bins;
    return (oc_box_axis){start, bin, job->samples > 0 ? job->samples : (int64_t)ceilf(bin), pixels};
}

/* Finds the two pixels around a sample, and the weight of the second. Returns false if the sample is more than a
 * pixel outside the image. */
OC_INLINE bool oc_pixels_around(oc_box_axis axis, int64_t bin, int64_t sample, int64_t *pixels, float *fraction) {
    const volatile float before = (float)bin * axis.bin;
    float position = axis.start + before + ((float)sample + 0.5f) * axis.bin / (float)axis.samples;
    if (!(position >= -1 && position <= (float)axis.pixels)) return false;
    position = position < 0 ? 0 : position;
    pixels[0] = oc_min((int64_t)position, axis.pixels - 1);
    pixels[1] = oc_min(pixels[0] + 1, axis.pixels - 1);
    *fraction = pixels[0] == pixels[1] ? 0 : position - (float)pixels[0];
    return true;
}

OC_FUNCTION void oc_roi_align_task(oc_frame *frame, const void *argument, int64_t task, float *sums) {
    const oc_roi_align_job *job = argument;
    const float *box = job->box(frame, task);
    const float *image = job->image(frame, task);
    const int64_t channels = job->columns;
    const int64_t padded = oc_padded(channels);
    const oc_box_axis down =
        oc_sample_side(job, box[OC_BOX_TOP], box[OC_BOX_BOTTOM], job->rows / job->bins_across, job->height);
    const oc_box_axis across = oc_sample_side(job, box[OC_BOX_LEFT], box[OC_BOX_RIGHT], job->bins_across, job->width);
    const float count = (float)oc_max(down.samples * across.samples, 1);
    for (int64_t bin = 0; bin < job->rows; bin++) {
        int64_t rows[2], columns[2];
        float lower, right;
        memset(sums, 0, (size_t)padded * sizeof(float));
        for (int64_t y = 0; y < down.samples; y++) {
            if (!oc_pixels_around(down, bin / job->bins_across, y, rows, &lower)) continue;
            for (int64_t x = 0; x < across.samples; x++) {
                if (!oc_pixels_around(across, bin % job->bins_across, x, columns, &right)) continue;
                const float weights[4] = {(1 - lower) * (1 - right), (1 - lower) * right, lower * (1 - right),
                                          lower * right};
                for (int64_t channel = 0; channel < channels; channel += OC_LANES) {
                    oc_vector sum = oc_splat(0);
                    for (int corner = 0; corner < 4; corner++) {
                        const float *pixel = image + (rows[corner / 2] * job->width + columns[corner % 2]) * channels;
                        sum += weights[corner] * oc_load(pixel + channel, oc_min(OC_LANES, channels - channel));
                    }
                    oc_store(sums + channel, oc_load(sums + channel, OC_LANES) + sum, OC_LANES);
                }
            }
        }
        for (int64_t channel = 0; channel < padded; channel++) sums[channel] /= count;
        job->finish(frame, &(oc_tile){.values = sums, .batch = task, .row = bin, .rows = 1, .columns = channels});
    }
}

OC_SHARED void oc_roi_align(oc_frame *frame, oc_roi_align_job *job) {
    frame->run(frame, oc_roi_align_task, job, job->batches, true);
}

#endif
