/* Special functions that C's math library lacks, in doubles, with eager PyTorch's results at poles and out of range. */
#ifndef OC_SPECIAL_H
#define OC_SPECIAL_H

#include "scalar.h"

#define OC_PI 3.14159265358979323846
#define OC_ROOT_PI 1.77245385090551602730
#define OC_NEGLIGIBLE 0x1p-56

/* These are the Bernoulli numbers B2, B4 and so on, for asymptotic series that converge from OC_ASYMPTOTIC on. */
enum { OC_BERNOULLI_COUNT = 8, OC_ASYMPTOTIC = 12 };
OC_FUNCTION const double oc_bernoulli[OC_BERNOULLI_COUNT] = {1. / 6,  -1. / 30,     1. / 42, -1. / 30,
                                                             5. / 66, -691. / 2730, 7. / 6,  -3617. / 510};

OC_FUNCTION double oc_special_digamma(double x) {
    if (x == 0) return copysign(INFINITY, -x);
    if (x < 0) {
        if (x == floor(x)) return NAN;
        return oc_special_digamma(1 - x) - OC_PI / tan(OC_PI * remainder(x, 1)); /* The reflection formula. */
    }
    double sum = 0;
    double power = 1;
    for (; x < OC_ASYMPTOTIC; x++) sum -= 1 / x;
    for (int k = 0; k < OC_BERNOULLI_COUNT; k++) {
        power /= x * x;
        sum -= oc_bernoulli[k] * power / (2 * k + 2);
    }
    return sum + log(x) - 0.5 / x;
}

/* Computes Hurwitz's zeta function: the first terms of its sum, and the rest by the Euler-Maclaurin formula. */
OC_FUNCTION double oc_special_zeta(double s, double q) {
    if (s <= 1) return s == 1 ? INFINITY : NAN;
    if (q <= 0) {
        if (q == floor(q)) return INFINITY;
        if (s != floor(s)) return NAN;
        const double below_zero = oc_special_zeta(s, ceil(q) - q) - oc_special_zeta(s, 1 - q);
        return oc_special_zeta(s, q - floor(q)) + (fmod(s, 2) == 0 ? below_zero : -below_zero);
    }
    double sum = 0;
    for (int k = 0; k < 2 * OC_ASYMPTOTIC; k++, q++) sum += pow(q, -s);
    const double next = pow(q, -s);
    if (next == 0 && isfinite(q)) return sum;
    sum += next * (q / (s - 1) + 0.5);
    double term = next * s / (2 * q);
    for (int k = 0; k < OC_BERNOULLI_COUNT; k++) {
        sum += oc_bernoulli[k] * term;
        term *= (s + 2 * k + 1) * (s + 2 * k + 2) / ((2 * k + 3) * (2 * k + 4) * q * q);
    }
    return sum;
}

/* Computes exp(x * x) * erfc(x), whose two factors leave a double's range near 26. */
OC_FUNCTION double oc_special_erfcx(double x) {
    if (!(x > 20)) return exp(x * x) * erfc(x);
    double sum = 1;
    double term = 1;
    for (int k = 1; k < 10; k++) {
        term *= (0.5 - k) / (x * x);
        sum += term;
    }
    return sum / (x * OC_ROOT_PI);
}

/* Returns the x at which erfc is `tail`, which is at most a half. It uses Newton's method on the logarithm, which is
 * nearly a parabola. */
OC_FUNCTION double oc_inverse_erfc(double tail) {
    if (!(tail > 0)) return tail == 0 ? INFINITY : NAN;
    const double target = log(tail);
    double x = sqrt(-target - 0.5 * log(1 - 2 * target));
    double change = 1;
    for (int iteration = 0; iteration < 8 && fabs(change) > 1e-9; iteration++) {
        const double scaled = oc_special_erfcx(x);
        change = (log(scaled) - x * x - target) * scaled * (OC_ROOT_PI / 2);
        x += change;
    }
    return x;
}

OC_FUNCTION double oc_special_erfinv(double y) {
    if (!(fabs(y) < 0.5)) return copysign(oc_inverse_erfc(1 - fabs(y)), y);
    double x = y * (OC_ROOT_PI / 2) * (1 + OC_PI / 12 * y * y);
    for (int iteration = 0; iteration < 3; iteration++) x -= (erf(x) - y) * exp(x * x) * (OC_ROOT_PI / 2);
    return x;
}

OC_FUNCTION double oc_special_ndtri(double p) {
    return sqrt(2) * (p < 0.25 ? -oc_inverse_erfc(2 * p) : oc_special_erfinv(2 * p - 1));
}

/* Computes the modified Bessel function I of order 0 or 1, times exp(-|x|). It uses the power series, or for a large
 * x the asymptotic one. */
OC_FUNCTION double oc_special_scaled_bessel_i(double order, double x) {
    const double size = fabs(x);
    double sum = 1;
    double term = 1;
    if (size < 25) {
        for (int k = 1; term > OC_NEGLIGIBLE * sum; k++) {
            term *= x * x / (4 * k * (k + order));
            sum += term;
        }
        return sum * (order ? x / 2 : 1) * exp(-size);
    }
    for (int k = 1; k < 20; k++) {
        term *= ((2 * k - 1) * (2 * k - 1) - 4 * order) / (8 * k * size);
        sum += term;
    }
    return sum / sqrt(2 * OC_PI * size) * (order && x < 0 ? -1 : 1);
}

/* Computes the modified Bessel function K of order 0 or 1, times exp(x). That is the integral of exp(x - x cosh t)
 * cosh(order t), taken by the trapezoid rule. */
OC_FUNCTION double oc_special_scaled_bessel_k(double order, double x) {
    if (x == 0) return INFINITY;
    if (!(x > 0)) return NAN;
    if (isinf(x)) return 0;
    const double step = 0.2 / sqrt(fmax(x / 4, 1));
    double sum = 0.5;
    double exponent = 0;
    for (int k = 1; exponent < 50; k++) {
        const double half = sinh(k * step / 2);
        exponent = 2 * x * half * half;
        sum += exp(-exponent) * cosh(order * k * step);
    }
    return sum * step;
}

/* Computes the regularised incomplete gamma function, or with `upper` one minus it. */
OC_FUNCTION double oc_special_incomplete_gamma(double upper, double a, double x) {
    if (!(a >= 0 && x >= 0) || (a == x && (a == 0 || isinf(a)))) return NAN;
    if (x == 0 || isinf(a)) return upper;
    if (a == 0 || isinf(x)) return 1 - upper;
    if (a > 1e6) { /* The series would be long. This is Temme's expansion, up to the first term after the Gaussian. */
        const double excess = (x - a) / a;
        const double eta = copysign(sqrt(2 * (excess - log1p(excess))), excess);
        const double skew = fabs(excess) < 1e-4 ? eta / 12 - 1. / 3 : 1 / excess - 1 / eta;
        const double side = upper ? 1 : -1;
        return erfc(side * eta * sqrt(a / 2)) / 2 + side * exp(-a * eta * eta / 2) / sqrt(2 * OC_PI * a) * skew;
    }
    const double prefactor = exp(a * log(x) - x - lgamma(a));
    if (x < a + 1) {
        double term = 1 / a;
        double sum = term;
        for (int k = 1; term > OC_NEGLIGIBLE * sum; k++) {
            term *= x / (a + k);
            sum += term;
        }
        return upper ? 1 - prefactor * sum : prefactor * sum;
    }
    double rest = 0; /* Legendre's continued fraction, from a depth at which it has converged. */
    for (int k = 120 + 12 * (int)sqrt(a); k > 0; k--) rest = k * (a - k) / (x + 2 * k + 1 - a + rest);
    const double tail = prefactor / (x + 1 - a + rest);
    return upper ? tail : 1 - tail;
}

/* Evaluates P[degree], where P[0] = 1, P[1] = `first`, and P[n + 1] = 2 x P[n] - P[n - 1]. */
OC_FUNCTION double oc_special_chebyshev(double x, double degree, double first) {
    const double n = trunc(degree);
    if (!(n > 0)) return n == 0;
    if (fabs(x) == 1) return pow(x, n) * (n * first * x - (n - 1));
    if (fabs(x) < 1 && n > 64) return (first * sin(n * acos(x)) - sin((n - 1) * acos(x))) / sin(acos(x));
    double previous = 1;
    double current = first;
    for (double k = 1; k < n && !isnan(current); k++) {
        const double next = 2 * x * current - previous;
        previous = current;
        current = next;
    }
    return current;
}

#endif
