/* Computes exp, erf, GELU and tanh on vectors. The coefficients are minimax fits for relative error, with the highest
 * power first. A NaN passes through. */
#ifndef OC_VECTOR_MATH_H
#define OC_VECTOR_MATH_H

#include "uint8.h"

/* Keeps interleaved chains of operations interleaved, where the compiler would emit one after the other. */
#ifdef __AVX__
#define OC_IN_ORDER(x) __asm__ volatile("" : "+v"(x))
#else
#define OC_IN_ORDER(x) (void)0
#endif

#define OC_LOG2_E 1.442695041f
#define OC_LN2 0.693147181f
/* ln 2 is OC_LN2_HIGH - OC_LN2_LOW. The first is short enough for its product with an exponent to be exact. */
#define OC_LN2_HIGH 0.693359375f
#define OC_LN2_LOW 2.12194440e-4f

/* This fits exp(x) for x within half of ln 2 from 0. */
#define OC_EXP_SERIES                                                                                                  \
    {1.381446697e-03f, 8.368780661e-03f, 4.166839423e-02f, 1.666652011e-01f, 4.999999341e-01f, 1.0f, 1.0f}
enum { OC_EXP_TERMS = 7 };

OC_INLINE oc_vector oc_polynomial(oc_vector x, const float *coefficients, int count) {
    oc_vector sum = oc_splat(coefficients[0]);
    OC_UNROLLED_FOR (int term = 1; term < count; term++) sum = oc_fma(sum, x, oc_splat(coefficients[term]));
    return sum;
}

OC_INLINE oc_vector oc_clamp(oc_vector x, float low, float high) {
    return oc_smaller(oc_splat(high), oc_larger(oc_splat(low), x));
}

/* Splits exp(x) into the result and a factor of 2^*power. */
OC_INLINE oc_vector oc_exp_fraction(oc_vector x, oc_mask *power) {
    static const float series[] = OC_EXP_SERIES;
    const oc_vector shift = oc_splat(OC_ROUNDING_SHIFT);
    const oc_vector shifted = oc_fma(x, oc_splat(OC_LOG2_E), shift);
    const oc_vector exponent = shifted - shift;
    *power = (oc_mask)((oc_bits)shifted - (oc_bits)shift);
    oc_vector reduced = oc_fma(exponent, oc_splat(-OC_LN2_HIGH), x);
    return oc_polynomial(oc_fma(exponent, oc_splat(OC_LN2_LOW), reduced), series, OC_EXP_TERMS);
}

OC_INLINE oc_vector oc_power_of_two(oc_mask power) { return (oc_vector)(((oc_bits)power + 127) << 23); }

OC_INLINE oc_vector oc_exp(oc_vector x) {
    /* Lanes that give 0 are set aside first: an underflow costs a hundred cycles on Intel cores. */
    const oc_mask underflows = x < -104.0f;
    oc_mask power;
    oc_vector fraction = oc_exp_fraction(oc_smaller(oc_splat(89.0f), oc_select(underflows, oc_splat(0), x)), &power);
    /* Two factors reach the subnormals and infinity, which one could not. */
    return oc_select(underflows, oc_splat(0),
                     fraction * oc_power_of_two(power >> 1) * oc_power_of_two(power - (power >> 1)));
}

/* Computes the divisor of a sigmoid, in half of oc_exp's time. Added to 1, exp(x) counts for nothing below -20, so half
 * of its power of two is always a normal number. */
OC_INLINE oc_vector oc_one_plus_exp(oc_vector x) {
    static const float series[] = OC_EXP_SERIES;
    x = oc_clamp(x, -20.0f, 89.0f);
    const oc_vector shift = oc_splat(OC_ROUNDING_SHIFT + 126);
    const oc_vector shifted = oc_fma(x, oc_splat(OC_LOG2_E), shift);
    const oc_vector exponent = shifted - shift;
    const oc_vector reduced = oc_fma(exponent, oc_splat(OC_LN2_LOW), oc_fma(exponent, oc_splat(-OC_LN2_HIGH), x));
    /* Two short chains of operations overlap where one long one would wait. */
    const oc_vector fraction =
        oc_fma(oc_polynomial(reduced, series, 4), reduced * reduced * reduced, oc_polynomial(reduced, series + 4, 3));
    return oc_fma(fraction + fraction, (oc_vector)((oc_bits)shifted << 23), oc_splat(1));
}

/* Replaces up to four vectors by their exp, for a softmax. Each x is at most 0 and is itself a rounded difference, so
 * ln 2 in one part is accurate enough. From -88 down the exponent's bits are all zero, and so is the result. */
OC_INLINE void oc_exp_negative(oc_vector *x, const int count) {
    static const float series[] = OC_EXP_SERIES;
    const oc_vector shift = oc_splat(OC_ROUNDING_SHIFT + 127);
    oc_vector shifted[4], sums[4];
    OC_UNROLLED_FOR (int vector = 0; vector < count; vector++) x[vector] = oc_larger(oc_splat(-88.0f), x[vector]);
    OC_UNROLLED_FOR (int vector = 0; vector < count; vector++)
        shifted[vector] = oc_fma(x[vector], oc_splat(OC_LOG2_E), shift);
    OC_UNROLLED_FOR (int vector = 0; vector < count; vector++)
        x[vector] = oc_fma(shifted[vector] - shift, oc_splat(-OC_LN2), x[vector]);
    OC_UNROLLED_FOR (int vector = 0; vector < count; vector++) sums[vector] = oc_splat(series[0]);
    OC_UNROLLED_FOR (int term = 1; term < OC_EXP_TERMS; term++) {
        OC_UNROLLED_FOR (int vector = 0; vector < count; vector++)
            sums[vector] = oc_fma(sums[vector], x[vector], oc_splat(series[term]));
        OC_UNROLLED_FOR (int vector = 0; vector < count; vector++) OC_IN_ORDER(sums[vector]);
    }
    OC_UNROLLED_FOR (int vector = 0; vector < count; vector++)
        x[vector] = sums[vector] * (oc_vector)((oc_bits)shifted[vector] << 23);
}

/* Computes x P(x^2) / Q(x^2), clamped to 1 or -1. The quotient stays as it is at `limit`, where the product is 1. */
OC_INLINE oc_vector oc_odd_rational(oc_vector x, float limit, const float *numerator, const float *denominator,
                                    int count) {
    const oc_vector magnitude = oc_abs(x);
    const oc_vector square = oc_smaller(oc_splat(limit * limit), x * x);
    const oc_vector ratio =
        magnitude * oc_polynomial(square, numerator, count) / oc_polynomial(square, denominator, count);
    return (oc_vector)((oc_mask)oc_smaller(oc_splat(1), ratio) | ((oc_mask)x ^ (oc_mask)magnitude));
}

OC_INLINE oc_vector oc_erf(oc_vector x) {
    static const float numerator[] = {2.050085641e-06f, 2.848835429e-04f, 3.765643574e-03f,
                                      5.274880677e-02f, 1.904070526e-01f, 1.128379107e+00f};
    static const float denominator[] = {3.809174086e-05f, 1.162542379e-03f, 1.496926975e-02f,
                                        1.141093597e-01f, 5.020766258e-01f, 1.0f};
    return oc_odd_rational(x, 3.92f, numerator, denominator, 6);
}

/* Computes x (1 + erf(x / sqrt 2)) / 2. It is oc_erf's fit with the factors moved in, which saves a quarter of the
 * operations. */
OC_INLINE oc_vector oc_gelu(oc_vector x) {
    static const float numerator[] = {1.902813348e-02f, 5.288366467e+00f, 1.398052201e+02f,
                                      3.916758659e+03f, 2.827660066e+04f, 3.351422646e+05f};
    static const float denominator[] = {6.103907843e+01f, 1.571917630e+03f, 2.396516560e+04f, 2.108915432e+05f,
                                        8.400771211e+05f};
    const oc_vector magnitude = oc_abs(x);
    const oc_vector square = oc_smaller(oc_splat(30.7328f), x * x);
    oc_vector divisor = square + denominator[0];
    OC_UNROLLED_FOR (int term = 1; term < 5; term++) divisor = oc_fma(divisor, square, oc_splat(denominator[term]));
    return oc_fma(magnitude, oc_smaller(oc_splat(0.5f), magnitude * oc_polynomial(square, numerator, 6) / divisor),
                  x * 0.5f);
}

OC_INLINE oc_vector oc_tanh(oc_vector x) {
    static const float numerator[] = {1.331909694e-08f, 2.058350219e-05f, 3.494035918e-03f, 1.337971836e-01f, 1.0f};
    static const float denominator[] = {7.762030236e-07f, 3.283094848e-04f, 2.587107755e-02f, 4.671303332e-01f, 1.0f};
    return oc_odd_rational(x, 9.02f, numerator, denominator, 5);
}

#endif
