/* exp, erf and tanh on vectors. The coefficients are minimax fits for relative error; NaN passes through. */
#ifndef OC_VECTOR_MATH_H
#define OC_VECTOR_MATH_H

#include "uint8.h"


/* Keeps interleaved chains of operations interleaved, where the compiler would emit one after the other. */
#ifdef __AVX__
#define OC_IN_ORDER(x) __asm__ volatile("" : "+v"(x))
#else
#define OC_IN_ORDER(x) (void)0
#endif

OC_INLINE oc_vector oc_polynomial(oc_vector x, const float *coefficients, int count) {
    oc_vector sum = oc_splat(coefficients[0]);
    OC_UNROLL
    for (int each = 1; each < count; each++) sum = oc_fma(sum, x, oc_splat(coefficients[each]));
    return sum;
}

OC_INLINE oc_vector oc_clamp(oc_vector x, float low, float high) {
    return oc_smaller(oc_splat(high), oc_larger(oc_splat(low), x));
}

/* For x within half of ln 2 from 0. */
#define OC_EXP_SERIES {1.381446697e-03f, 8.368780661e-03f, 4.166839423e-02f, 1.666652011e-01f, 4.999999341e-01f, 1.0f, 1.0f}

/* exp(x) is the result times 2^*power. */
OC_INLINE oc_vector oc_exp_fraction(oc_vector x, oc_mask *power) {
    static const float series[] = OC_EXP_SERIES;
    /* Adding 1.5 * 2^23 rounds to a whole number, and leaves it in the low bits. */
    const oc_vector shift = oc_splat(0x1.8p23f), shifted = oc_fma(x, oc_splat(1.442695041f), shift);
    const oc_vector whole = shifted - shift;
    *power = (oc_mask)((oc_bits)shifted - (oc_bits)shift);
    /* ln 2 in two parts, the first short enough for its product to be exact. */
    oc_vector rest = oc_fma(whole, oc_splat(-0.693359375f), x);
    return oc_polynomial(oc_fma(whole, oc_splat(2.12194440e-4f), rest), series, 7);
}

OC_INLINE oc_vector oc_power_of_two(oc_mask power) { return (oc_vector)(((oc_bits)power + 127) << 23); }

OC_INLINE oc_vector oc_exp(oc_vector x) {
    /* Lanes that give 0 are set aside first: an underflow costs a hundred cycles on Intel cores. */
    const oc_mask zero = x < -104.0f;
    oc_mask power;
    oc_vector fraction = oc_exp_fraction(oc_smaller(oc_splat(89.0f), oc_select(zero, oc_splat(0), x)), &power);
    /* Two factors reach the subnormals and infinity, which one could not. */
    return oc_select(zero, oc_splat(0), fraction * oc_power_of_two(power >> 1) * oc_power_of_two(power - (power >> 1)));
}

/* The divisor of a sigmoid, in half of oc_exp's time. Beside 1, exp(x) counts for nothing below -20, so half of
 * its power of two is always a normal number. */
OC_INLINE oc_vector oc_one_plus_exp(oc_vector x) {
    static const float series[] = OC_EXP_SERIES;
    x = oc_clamp(x, -20.0f, 89.0f);
    const oc_vector shift = oc_splat(0x1.8p23f + 126), shifted = oc_fma(x, oc_splat(1.442695041f), shift), whole = shifted - shift;
    const oc_vector rest = oc_fma(whole, oc_splat(2.12194440e-4f), oc_fma(whole, oc_splat(-0.693359375f), x));
    /* Two short chains of operations overlap where one long one would wait. */
    const oc_vector fraction = oc_fma(oc_polynomial(rest, series, 4), rest * rest * rest, oc_polynomial(rest, series + 4, 3));
    return oc_fma(fraction + fraction, (oc_vector)((oc_bits)shifted << 23), oc_splat(1));
}

/* For x <= 0 that is itself a rounded difference, which one part of ln 2 matches in accuracy. From -88 down the
 * exponent's bits are all zero, and so is the result. */
OC_INLINE void oc_exp_negative(oc_vector *x, const int count) {
    static const float series[] = OC_EXP_SERIES;
    const oc_vector shift = oc_splat(0x1.8p23f + 127);
    oc_vector shifted[4], sum[4];
#define OC_EACH OC_UNROLL for (int each = 0; each < count; each++)
    OC_EACH x[each] = oc_larger(oc_splat(-88.0f), x[each]);
    OC_EACH shifted[each] = oc_fma(x[each], oc_splat(1.442695041f), shift);
    OC_EACH x[each] = oc_fma(shifted[each] - shift, oc_splat(-0.693147181f), x[each]);
    OC_EACH sum[each] = oc_splat(series[0]);
    OC_UNROLL for (int term = 1; term < 7; term++) {
        OC_EACH sum[each] = oc_fma(sum[each], x[each], oc_splat(series[term]));
        OC_EACH OC_IN_ORDER(sum[each]);
    }
    OC_EACH x[each] = sum[each] * (oc_vector)((oc_bits)shifted[each] << 23);
#undef OC_EACH
}

/* x P(x^2) / Q(x^2), up to 1 or -1. The quotient stays as it is at `limit`, where the product reaches 1. */
OC_INLINE oc_vector oc_odd_rational(oc_vector x, float limit, const float *above, const float *below, int count) {
    const oc_vector size = oc_abs(x), square = oc_smaller(oc_splat(limit * limit), x * x);
    const oc_vector ratio = size * oc_polynomial(square, above, count) / oc_polynomial(square, below, count);
    return (oc_vector)((oc_mask)oc_smaller(oc_splat(1), ratio) | ((oc_mask)x ^ (oc_mask)size));
}

OC_INLINE oc_vector oc_erf(oc_vector x) {
    static const float above[] = {2.050085641e-06f, 2.848835429e-04f, 3.765643574e-03f,
                                  5.274880677e-02f, 1.904070526e-01f, 1.128379107e+00f};
    static const float below[] = {3.809174086e-05f, 1.162542379e-03f, 1.496926975e-02f,
                                  1.141093597e-01f, 5.020766258e-01f, 1.0f};
    return oc_odd_rational(x, 3.92f, above, below, 6);
}

/* x (1 + erf(x / sqrt 2)) / 2 in a quarter fewer operations: oc_erf's fit, with the factors moved into it. */
OC_INLINE oc_vector oc_gelu(oc_vector x) {
    static const float above[] = {1.902813348e-02f, 5.288366467e+00f, 1.398052201e+02f,
                                  3.916758659e+03f, 2.827660066e+04f, 3.351422646e+05f};
    static const float below[] = {6.103907843e+01f, 1.571917630e+03f, 2.396516560e+04f, 2.108915432e+05f, 8.400771211e+05f};
    const oc_vector size = oc_abs(x), square = oc_smaller(oc_splat(30.7328f), x * x);
    oc_vector divisor = square + below[0];
    OC_UNROLL for (int each = 1; each < 5; each++) divisor = oc_fma(divisor, square, oc_splat(below[each]));
    return oc_fma(size, oc_smaller(oc_splat(0.5f), size * oc_polynomial(square, above, 6) / divisor), x * 0.5f);
}

OC_INLINE oc_vector oc_tanh(oc_vector x) {
    static const float above[] = {1.331909694e-08f, 2.058350219e-05f, 3.494035918e-03f, 1.337971836e-01f, 1.0f};
    static const float below[] = {7.762030236e-07f, 3.283094848e-04f, 2.587107755e-02f, 4.671303332e-01f, 1.0f};
    return oc_odd_rational(x, 9.02f, above, below, 5);
}

#endif
