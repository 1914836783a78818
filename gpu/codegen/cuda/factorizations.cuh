// Cholesky, LU and QR, which store their factors as LAPACK does.

namespace linalg {

// `info` is the order of the first minor that is not positive. The other triangle is kept.
template <class T> inline void cholesky(Matrix<const T> input, Matrix<T> a, Matrix<int> info, bool lower) {
  a.fill(input);
  a = a.transposed(!lower);
  int failed = 0;
  EACH_IN_TURN(step, a.rows) {
    Matrix<T> rest = a.from(step, step);
    Real<T> root = sqrt(real(rest(0)));
    __syncthreads();
    if (!(root > 0)) {
      failed = step + 1;
      break;
    }
    EACH_BY_THREAD(i, rest.rows) rest(i) = i ? rest(i) / root : number<T>(root);
    __syncthreads();
    EACH_BY_WARP(i, rest.rows) EACH_BY_LANE(j, i) rest(i, j + 1) = rest(i, j + 1) - rest(i) * conjugate(rest(j + 1));
    __syncthreads();
  }
  info.fill_with(failed);
}

// With partial pivoting. `pivots` count from 1, as does `info`, the first pivot that is zero.
template <class T> inline void lu(Matrix<const T> input, Matrix<T> a, Matrix<int> pivots, Matrix<int> info) {
  a.fill(input);
  int singular = 0;
  EACH_IN_TURN(step, pivots.rows) {
    Matrix<T> rest = a.from(step, step);
    int row = warp_argmax(rest.rows, [&](int i) { return fabs(real(rest(i))) + fabs(imag(rest(i))); });
    T pivot = rest(row);
    __syncthreads();
    if (threadIdx.x == 0) pivots(step) = step + row + 1;
    if (magnitude(pivot) == 0) {
      singular = singular ? singular : step + 1;
      continue;
    }
    EACH_BY_THREAD(j, a.columns) exchange(a(step, j), a(step + row, j));
    __syncthreads();
    EACH_BY_THREAD(i, rest.rows - 1) rest(i + 1) = rest(i + 1) / pivot;
    __syncthreads();
    rest.from(1, 1).fill([&](int i, int j) { return rest(i + 1, j + 1) - rest(i + 1) * rest(0, j + 1); });
  }
  info.fill_with(singular);
}

// XLA's form, in which pivots count from 0.
template <class T>
inline void lu_with_permutation(Matrix<const T> input, Matrix<T> a, Matrix<int> pivots, Matrix<int> rows, Matrix<int> info) {
  lu(input, a, pivots, info);
  rows.fill([](int i, int) { return i; });
  if (threadIdx.x == 0) EACH_IN_TURN(step, pivots.rows) exchange(rows(step), rows(--pivots(step)));
}

// Of the first column, over a power of two. Each warp works it out for itself.
template <class T> inline Real<T> scaled_norm(Matrix<T> x, Real<T>& scale) {
  Real<T> largest = 0, sum = 0;
  EACH_BY_LANE(i, x.rows) largest = larger(largest, magnitude(x(i)));
  scale = power_of_two_below(warp_max(largest));
  EACH_BY_LANE(i, x.rows) sum += squared(x(i) / scale);
  return sqrt(warp_sum(sum));
}

// Multiplies c by I - tau v v^H, where v is the first column of `stored` with 1 as its first element.
template <class Stored, class T> inline void reflect(Matrix<Stored> stored, T tau, Matrix<T> c) {
  auto v = [&](int i) { return i ? stored(i) : number<T>(1); };
  if (magnitude(tau) != 0) EACH_BY_WARP(j, c.columns) {
    T along = {};
    EACH_BY_LANE(i, c.rows) along = along + conjugate(v(i)) * c(i, j);
    along = tau * warp_sum(along);
    EACH_BY_LANE(i, c.rows) c(i, j) = c(i, j) - v(i) * along;
  }
  __syncthreads();
}

// Reflects the first column onto a real multiple of the first axis, and stores v below that.
template <class T> inline void eliminate_column(Matrix<T> a, T& stored_tau) {
  Real<T> scale, norm = scaled_norm(a, scale), unwanted = fabs(imag(a(0)));
  EACH_BY_LANE(i, a.rows - 1) unwanted = larger(unwanted, magnitude(a(i + 1)));
  bool is_done = warp_max(unwanted) == 0;
  T alpha = a(0) / scale, beta = number<T>(-copysign(norm, real(alpha)));
  T tau = is_done ? T{} : (beta - alpha) / real(beta);
  __syncthreads();
  if (threadIdx.x == 0) stored_tau = tau;
  if (!is_done) EACH_BY_THREAD(i, a.rows) a(i) = i ? a(i) / scale / (alpha - beta) : beta * scale;
  __syncthreads();
  reflect(a, conjugate(tau), a.from(0, 1));
}

template <class T> inline void qr_in_place(Matrix<T> a, Matrix<T> taus) {
  EACH_IN_TURN(step, taus.rows) eliminate_column(a.from(step, step), taus(step));
}

template <class T> inline void qr(Matrix<const T> input, Matrix<T> a, Matrix<T> taus) {
  a.fill(input);
  qr_in_place(a, taus);
}

// Columns that are `fixed` come first, and then always the longest. `order` counts from 1.
template <class T>
inline void pivoted_qr(Matrix<const T> input, Matrix<const int> fixed, Matrix<T> a, Matrix<int> order, Matrix<T> taus, Matrix<Real<T>> norms) {
  a.fill(input);
  order.fill([](int j, int) { return j + 1; });
  EACH_IN_TURN(step, taus.rows) {
    EACH_BY_WARP(j, a.columns - step) {
      Real<T> scale, norm = scaled_norm(a.from(step, step + j), scale);
      if (threadIdx.x % 32 == 0) norms(j) = fixed(order(step + j) - 1) ? 1 / Real<T>(0) : norm * scale;
    }
    __syncthreads();
    int column = step + warp_argmax(a.columns - step, norms);
    EACH_BY_THREAD(i, a.rows) exchange(a(i, step), a(i, column));
    if (threadIdx.x == 0) exchange(order(step), order(column));
    __syncthreads();
    eliminate_column(a.from(step, step), taus(step));
  }
}

// Multiplies c from the left by the product of the stored reflectors, or by its adjoint.
template <class Stored, class T>
inline void apply_reflectors(Matrix<Stored> stored, Matrix<Stored> taus, Matrix<T> c, bool adjoint) {
  EACH_IN_TURN(turn, taus.rows) {
    int step = adjoint ? turn : taus.rows - 1 - turn;
    reflect(stored.from(step, step), adjoint ? conjugate(taus(step)) : taus(step), c.from(step, 0));
  }
}

template <class T> inline void form_q(Matrix<const T> stored, Matrix<const T> taus, Matrix<T> q) {
  q.fill([](int i, int j) { return number<T>(i == j); });
  apply_reflectors(stored, taus, q, false);
}

// From the right, C Q is the adjoint of Q^H C^H.
template <class T>
inline void multiply_by_q(Matrix<const T> stored, Matrix<const T> taus, Matrix<const T> input, Matrix<T> c, bool left, bool adjoint) {
  c.fill([&](int i, int j) { return left ? input(i, j) : conjugate(input(i, j)); });
  apply_reflectors(stored, taus, c.transposed(!left), adjoint == left);
  if (!left) c.fill([&](int i, int j) { return conjugate(c(i, j)); });
}

}  // namespace linalg
