/* Factorisations and substitution on small matrices, in doubles, with one matrix in a thread's scratch at a time.
 *
 * The methods keep LAPACK's letters: `a` is a row-major matrix of m rows by n columns, and k counts the steps. LU
 * and QR keep their pivots or their reflections' factors in one further row, number m. `Elimination` in the IR says
 * what each method is given and leaves. */
#ifndef OC_ELIMINATION_H
#define OC_ELIMINATION_H

#include "tile.h"

typedef struct oc_elimination_job oc_elimination_job;
typedef void oc_elimination_method(const oc_elimination_job *job, double *a);

struct oc_elimination_job {
    int64_t batches, rows, columns, order;
    double roundoff;
    oc_elimination_method *method;
    oc_matrix_at *matrix;
    oc_finish *finish;
};

OC_INLINE void oc_subtract_multiple(double *row, double factor, const double *other, int64_t start, int64_t end) {
    for (int64_t column = start; column < end; column++) row[column] -= factor * other[column];
}

/* Returns the row of the largest entry on or below the diagonal. An entry that is no more than the input's rounding,
 * left over from terms that cancel, becomes zero: eager finds a matrix singular by rounding such an entry away. */
OC_FUNCTION int64_t oc_pivot_row(const oc_elimination_job *job, double *a, int64_t k) {
    const int64_t n = job->columns;
    int64_t pivot = k;
    for (int64_t i = k; i < job->rows - 1; i++) {
        double cancelled = 0;
        for (int64_t j = 0; j < k; j++) cancelled += fabs(a[i * n + j] * a[j * n + k]);
        if (fabs(a[i * n + k]) < job->roundoff * cancelled) a[i * n + k] = 0;
        if (fabs(a[i * n + k]) > fabs(a[pivot * n + k])) pivot = i;
    }
    return pivot;
}

/* Factorises with partial pivoting. The pivots are counted from 1, as eager's are. */
OC_FUNCTION void oc_lu(const oc_elimination_job *job, double *a) {
    const int64_t m = job->rows - 1;
    const int64_t n = job->columns;
    for (int64_t k = 0; k < job->order; k++) {
        const int64_t pivot = oc_pivot_row(job, a, k);
        a[m * n + k] = (double)(pivot + 1);
        for (int64_t j = 0; j < n; j++) {
            const double moved = a[k * n + j];
            a[k * n + j] = a[pivot * n + j];
            a[pivot * n + j] = moved;
        }
        for (int64_t i = k + 1; i < m && a[k * n + k] != 0; i++) {
            a[i * n + k] /= a[k * n + k];
            oc_subtract_multiple(a + i * n, a[i * n + k], a + k * n, k + 1, n);
        }
    }
}

/* Factorises in the lower triangle, and stops at a diagonal entry that is not positive. */
OC_FUNCTION void oc_cholesky(const oc_elimination_job *job, double *a) {
    const int64_t n = job->columns;
    for (int64_t k = 0; k < n; k++) {
        double *diagonal = &a[k * n + k];
        const double original = *diagonal;
        for (int64_t j = 0; j < k; j++) *diagonal -= a[k * n + j] * a[k * n + j];
        if (fabs(*diagonal) < job->roundoff * fabs(original) && isfinite(original)) *diagonal = 0;
        if (!(*diagonal > 0)) return;
        *diagonal = sqrt(*diagonal);
        for (int64_t i = k + 1; i < n; i++) {
            for (int64_t j = 0; j < k; j++) a[i * n + k] -= a[i * n + j] * a[k * n + j];
            a[i * n + k] /= *diagonal;
        }
    }
}

/* Solves a lower triangular system, whose right-hand sides are the columns from `order` on. */
OC_FUNCTION void oc_substitute(const oc_elimination_job *job, double *a) {
    const int64_t n = job->columns;
    for (int64_t i = 0; i < job->order; i++) {
        for (int64_t k = 0; k < i; k++) oc_subtract_multiple(a + i * n, a[i * n + k], a + k * n, job->order, n);
        for (int64_t j = job->order; j < n; j++) a[i * n + j] /= a[i * n + i];
    }
}

/* Applies reflection k to the columns from `start` on. Its vector is 1 on the diagonal, and then column k below it. */
OC_FUNCTION void oc_reflect_once(const oc_elimination_job *job, double *a, int64_t k, int64_t start) {
    const int64_t m = job->rows - 1;
    const int64_t n = job->columns;
    for (int64_t j = start; j < n; j++) {
        double projection = a[k * n + j];
        for (int64_t i = k + 1; i < m; i++) projection += a[i * n + k] * a[i * n + j];
        projection *= a[m * n + k];
        a[k * n + j] -= projection;
        for (int64_t i = k + 1; i < m; i++) a[i * n + j] -= projection * a[i * n + k];
    }
}

/* Factorises by Householder reflections, with LAPACK's signs, which eager's results have. */
OC_FUNCTION void oc_qr(const oc_elimination_job *job, double *a) {
    const int64_t m = job->rows - 1;
    const int64_t n = job->columns;
    for (int64_t k = 0; k < job->order; k++) {
        double below = 0;
        for (int64_t i = k + 1; i < m; i++) below = hypot(below, a[i * n + k]);
        if (below == 0) continue;
        const double head = a[k * n + k];
        const double length = -copysign(hypot(head, below), head);
        for (int64_t i = k + 1; i < m; i++) a[i * n + k] /= head - length;
        a[k * n + k] = length;
        a[m * n + k] = (length - head) / length;
        oc_reflect_once(job, a, k, k + 1);
    }
}

/* Multiplies the columns from `order` on by Q. */
OC_FUNCTION void oc_reflect(const oc_elimination_job *job, double *a) {
    for (int64_t k = job->order - 1; k >= 0; k--) oc_reflect_once(job, a, k, job->order);
}

/* Multiplies them by the transpose of Q. */
OC_FUNCTION void oc_reflect_back(const oc_elimination_job *job, double *a) {
    for (int64_t k = 0; k < job->order; k++) oc_reflect_once(job, a, k, job->order);
}

OC_INLINE int64_t oc_matrices_per_task(const oc_elimination_job *job) {
    return oc_rows_per_task(job->rows * job->columns * job->order);
}

OC_FUNCTION void oc_elimination_task(oc_frame *frame, const void *argument, int64_t task, float *scratch) {
    const oc_elimination_job *job = argument;
    double *a = (double *)(void *)scratch;
    const int64_t matrices_per_task = oc_matrices_per_task(job);
    for (int64_t batch = task * matrices_per_task; batch < oc_min(job->batches, (task + 1) * matrices_per_task);
         batch++) {
        memcpy(a, job->matrix(frame, batch), (size_t)(job->rows * job->columns) * sizeof *a);
        job->method(job, a);
        job->finish(
            frame,
            &(oc_tile){
                .values = a, .stride = job->columns, .batch = batch, .rows = job->rows, .columns = job->columns});
    }
}

OC_SHARED void oc_elimination(oc_frame *frame, oc_elimination_job *job) {
    frame->run(frame, oc_elimination_task, job, oc_ceil_divide(job->batches, oc_matrices_per_task(job)), true);
}

#endif
