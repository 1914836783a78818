inline double digamma(double x) {
  if (x <= 0 && x == floor(x)) return x == 0 ? -1 / x : x * 0 / 0;
  double total = 0;
  if (x < 0) {  // psi(x) = psi(1 - x) - pi cot(pi x)
    total = -3.141592653589793 * cospi(x) / sinpi(x);
    x = 1 - x;
  }
  for (; x < 16; x += 1) total -= 1 / x;
  // The asymptotic series, whose n-th coefficient is the Bernoulli number B(2n) over 2n.
  double y = 1 / (x * x);
  double tail = y * (1. / 12 - y * (1. / 120 - y * (1. / 252 - y * (1. / 240 - y * (1. / 132 - y * (691. / 32760))))));
  return total + (log(x) - (0.5 / x + tail));
}
