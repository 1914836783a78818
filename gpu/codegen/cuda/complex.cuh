#define COMPLEX_FUNCTION template <class F> inline Complex<F>

template <class F> inline F complex_abs(Complex<F> a) { return hypot(a.re, a.im); }
template <class F> inline F complex_real(Complex<F> a) { return a.re; }
template <class F> inline F complex_imag(Complex<F> a) { return a.im; }
template <class F> inline bool complex_equal(Complex<F> a, Complex<F> b) { return a.re == b.re && a.im == b.im; }
template <class F> inline bool complex_is_nan(Complex<F> a) { return !complex_equal(a, a); }
template <class F> inline bool complex_less(Complex<F> a, Complex<F> b) {
  return !complex_is_nan(a) && !complex_is_nan(b) && (a.re == b.re ? a.im < b.im : a.re < b.re);
}

COMPLEX_FUNCTION complex_add(Complex<F> a, Complex<F> b) { return {a.re + b.re, a.im + b.im}; }
COMPLEX_FUNCTION complex_subtract(Complex<F> a, Complex<F> b) { return {a.re - b.re, a.im - b.im}; }
COMPLEX_FUNCTION complex_negate(Complex<F> a) { return {float_negate(a.re), float_negate(a.im)}; }
COMPLEX_FUNCTION complex_conjugate(Complex<F> a) { return {a.re, -a.im}; }
COMPLEX_FUNCTION complex_times_i(Complex<F> a) { return {-a.im, a.re}; }
COMPLEX_FUNCTION complex_over_i(Complex<F> a) { return {a.im, -a.re}; }
COMPLEX_FUNCTION complex_multiply(Complex<F> a, Complex<F> b) {
  return {fma(a.re, b.re, -(a.im * b.im)), fma(a.re, b.im, a.im * b.re)};
}
COMPLEX_FUNCTION complex_maximum(Complex<F> a, Complex<F> b) {
  return !complex_is_nan(a) && (complex_less(a, b) || complex_is_nan(b)) ? b : a;
}
COMPLEX_FUNCTION complex_minimum(Complex<F> a, Complex<F> b) {
  return !complex_is_nan(a) && (complex_less(b, a) || complex_is_nan(b)) ? b : a;
}

// Smith's method, which avoids squaring the divisor.
COMPLEX_FUNCTION complex_divide(Complex<F> a, Complex<F> b) {
  if (b.re == 0 && b.im == 0) return {a.re / F(0), a.im / F(0)};
  if (fabs(b.re) < fabs(b.im)) a = complex_over_i(a), b = complex_over_i(b);
  F ratio = b.im / b.re, scale = fma(b.im, ratio, b.re);
  return {fma(a.im, ratio, a.re) / scale, fma(-a.re, ratio, a.im) / scale};
}

COMPLEX_FUNCTION complex_sign(Complex<F> a) {
  F radius = complex_abs(a);
  return radius == 0 ? Complex<F>{0, 0} : Complex<F>{a.re / radius, a.im / radius};
}

COMPLEX_FUNCTION complex_sqrt(Complex<F> a) {
  if (isinf(a.im)) return {fabs(a.im), a.im};
  if (a.re == 0 && a.im == 0) return {0, a.im};
  F large = sqrt(fabs(a.re) / 2 + complex_abs(a) / 2), small = fabs(a.im) / large / 2;
  return {a.re < 0 ? small : large, copysign(a.re < 0 ? large : small, a.im)};
}
COMPLEX_FUNCTION complex_rsqrt(Complex<F> a) { return complex_divide(Complex<F>{1, 0}, complex_sqrt(a)); }

COMPLEX_FUNCTION complex_polar(F radius, F angle) {
  F sine, cosine;
  sincos(angle, &sine, &cosine);
  return {radius * cosine, angle == 0 ? angle : radius * sine};
}
COMPLEX_FUNCTION complex_cbrt(Complex<F> a) { return complex_polar(cbrt(complex_abs(a)), atan2(a.im, a.re) / 3); }
COMPLEX_FUNCTION complex_exponential(Complex<F> a) { return complex_polar(exp(a.re), a.im); }
COMPLEX_FUNCTION complex_exponential_minus_one(Complex<F> a) {
  Complex<F> half = complex_polar(F(1), a.im / 2);
  F versine = 2 * half.im * half.im;
  return {expm1(a.re) * (1 - versine) - versine, a.im == 0 ? a.im : exp(a.re) * 2 * half.im * half.re};
}
COMPLEX_FUNCTION complex_log(Complex<F> a) { return {log(complex_abs(a)), atan2(a.im, a.re)}; }
COMPLEX_FUNCTION complex_exp2(Complex<F> a) { return complex_polar(exp2(a.re), a.im * F(0.6931471805599453)); }
COMPLEX_FUNCTION complex_log2(Complex<F> a) { return {log2(complex_abs(a)), atan2(a.im, a.re) * F(1.4426950408889634)}; }
COMPLEX_FUNCTION complex_log_plus_one(Complex<F> a) {
  bool small = fabs(a.re) < F(0.5) && fabs(a.im) < F(0.5);
  F magnitude = small ? log1p(fma(a.re, 2 + a.re, a.im * a.im)) / 2 : log(hypot(1 + a.re, a.im));
  return {magnitude, atan2(a.im, 1 + a.re)};
}
COMPLEX_FUNCTION complex_logistic(Complex<F> a) {
  Complex<F> small = complex_exponential(a.re < 0 ? a : complex_negate(a)), one = {1, 0};
  return complex_divide(a.re < 0 ? small : one, complex_add(one, small));
}
COMPLEX_FUNCTION complex_power(Complex<F> a, Complex<F> b) {
  if ((a.re == 1 && a.im == 0) || (b.re == 0 && b.im == 0)) return {1, 0};
  if (a.re == 0 && a.im == 0 && b.re > 0) return {0, 0};
  if (isinf(a.re) && a.re > 0 && a.im == 0 && b.im == 0) return {b.re > 0 ? a.re : F(0), 0};
  return complex_exponential(complex_multiply(b, complex_log(a)));
}
COMPLEX_FUNCTION complex_atan2(Complex<F> y, Complex<F> x) {
  Complex<F> radius = complex_sqrt(complex_add(complex_multiply(x, x), complex_multiply(y, y)));
  return complex_over_i(complex_log(complex_divide(complex_add(x, complex_times_i(y)), radius)));
}

COMPLEX_FUNCTION complex_sinh(Complex<F> a) {
  Complex<F> turn = complex_polar(F(1), a.im);
  return {sinh(a.re) * turn.re, a.im == 0 ? a.im : cosh(a.re) * turn.im};
}
COMPLEX_FUNCTION complex_cosh(Complex<F> a) {
  Complex<F> turn = complex_polar(F(1), a.im);
  return {cosh(a.re) * turn.re, a.im == 0 ? a.im : sinh(a.re) * turn.im};
}
COMPLEX_FUNCTION complex_tanh(Complex<F> a) {
  Complex<F> turn = complex_polar(F(1), a.im);
  if (fabs(a.re) > 20) return {copysign(F(1), a.re), 4 * turn.re * turn.im * exp(-2 * fabs(a.re))};
  F s = sinh(a.re), scale = fma(s, s, turn.re * turn.re);
  return {s * sqrt(fma(s, s, F(1))) / scale, turn.re * turn.im / scale};
}
COMPLEX_FUNCTION complex_sine(Complex<F> a) { return complex_over_i(complex_sinh(complex_times_i(a))); }
COMPLEX_FUNCTION complex_cosine(Complex<F> a) { return complex_cosh(complex_times_i(a)); }
COMPLEX_FUNCTION complex_tan(Complex<F> a) { return complex_over_i(complex_tanh(complex_times_i(a))); }

// The inverse functions follow Kahan's "Branch Cuts for Complex Elementary Functions".
COMPLEX_FUNCTION complex_asin(Complex<F> a) {
  Complex<F> m = complex_sqrt(Complex<F>{1 - a.re, -a.im}), p = complex_sqrt(Complex<F>{1 + a.re, a.im});
  return {atan2(a.re, m.re * p.re - m.im * p.im), asinh(m.re * p.im - m.im * p.re)};
}
COMPLEX_FUNCTION complex_acos(Complex<F> a) {
  Complex<F> m = complex_sqrt(Complex<F>{1 - a.re, -a.im}), p = complex_sqrt(Complex<F>{1 + a.re, a.im});
  return {2 * atan2(m.re, p.re), asinh(p.re * m.im - p.im * m.re)};
}
COMPLEX_FUNCTION complex_acosh(Complex<F> a) {
  Complex<F> angle = complex_acos(a);
  return {fabs(angle.im), copysign(angle.re, a.im)};
}
COMPLEX_FUNCTION complex_asinh(Complex<F> a) { return complex_over_i(complex_asin(complex_times_i(a))); }
COMPLEX_FUNCTION complex_atanh(Complex<F> a) {
  Complex<F> twice = complex_subtract(complex_log_plus_one(a), complex_log_plus_one(complex_negate(a)));
  return {twice.re / 2, twice.im / 2};
}
