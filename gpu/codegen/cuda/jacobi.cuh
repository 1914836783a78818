// Hermitian eigenproblems and the SVD by Jacobi's method, which rotates many pairs of columns at once.
// The work has an even number of columns: one of zeros may pad it, and is never rotated.

namespace linalg {

constexpr int kMostSweeps = 60;

// A round-robin tournament, in whose `count - 1` rounds each two columns meet once.
struct Pair {
  int p, q;
  Pair(int count, int round, int table)
      : p((round + table) % max(count - 1, 1)), q(table ? (round - table + count - 1) % max(count - 1, 1) : count - 1) {}
};

// The tangent, with its phase, of the smaller angle that makes [[a, g], [g^H, b]] diagonal.
template <class T> inline T tangent(Real<T> a, Real<T> b, T g) {
  Real<T> half_gap = (b - a) / 2, scale = larger(fabs(half_gap), magnitude(g));
  half_gap /= scale, g = g / scale;
  return g / (half_gap + copysign(sqrt(half_gap * half_gap + squared(g)), half_gap));
}

// The cosine is kept as its distance from 1, or many small rotations would lengthen a vector.
template <class T> struct Rotation {
  T sine;
  Real<T> versine;

  Rotation(T tangent) {
    Real<T> secant = sqrt(1 + squared(tangent));
    sine = tangent / secant, versine = squared(tangent) / (secant * (1 + secant));
  }
  void apply(T& p, T& q) const {
    T x = p, y = q;
    p = x - (conjugate(sine) * y + x * versine), q = y + (sine * x - y * versine);
  }
};

// Scales the elements to about 1, and returns by what. That is not finite if one of them is not.
template <class T> inline Real<T> normalize(Matrix<T> a) {
  Real<T> largest = 0;
  EACH_BY_WARP(j, a.columns) EACH_BY_LANE(i, a.rows) largest = larger(largest, magnitude(a(i, j)));
  Real<T> scale = power_of_two_below(block_max(largest));
  a.fill([&](int i, int j) { return a(i, j) / scale; });
  return scale;
}

// A stable sort by counting. No key is NaN.
template <class Key> inline void sort_places(Matrix<int> order, Key key) {
  EACH_BY_THREAD(i, order.rows) {
    int rank = 0;
    EACH_IN_TURN(j, order.rows) rank += key(j) < key(i) || (key(j) == key(i) && j < i);
    order(rank) = i;
  }
  __syncthreads();
}

// One round of two-sided rotations. Each thread turns a 2x2 block, and mirrors it in the diagonal.
template <class T> inline void rotate_both_sides(Matrix<T> a, Matrix<T> tangents, int round) {
  EACH_BY_THREAD(at, tangents.rows * tangents.rows) {
    int down = at / max(tangents.rows, 1), across = at - down * tangents.rows;
    if (down > across) continue;
    Pair i(a.rows, round, down), j(a.rows, round, across);
    T pp = a(i.p, j.p), pq = a(i.p, j.q), qp = a(i.q, j.p), qq = a(i.q, j.q), t = tangents(across);
    if (down < across) {
      Rotation<T> right(t), left(conjugate(tangents(down)));
      right.apply(pp, pq), right.apply(qp, qq), left.apply(pp, qp), left.apply(pq, qq);
    } else if (magnitude(t) != 0) {
      T shift = number<T>(real(conjugate(t) * pq));
      pp = pp - shift, qq = qq + shift, pq = qp = T{};
    }
    a(j.p, i.p) = conjugate(pp), a(j.q, i.p) = conjugate(pq), a(j.p, i.q) = conjugate(qp), a(j.q, i.q) = conjugate(qq);
    a(i.p, j.p) = pp, a(i.p, j.q) = pq, a(i.q, j.p) = qp, a(i.q, j.q) = qq;
  }
}

// Reads one triangle. The values ascend. `info` is 1 if the input is not finite, or if it has not converged.
template <class T>
inline void eigh(Matrix<const T> input, Matrix<T> vectors, Matrix<Real<T>> values, Matrix<int> info,
                 Matrix<T> a, Matrix<T> v, Matrix<T> tangents, Matrix<int> order, bool lower) {
  typedef Real<T> F;
  a.fill([&](int i, int j) {
    if (max(i, j) >= input.rows) return T{};
    return i == j ? number<T>(real(input(i, i))) : (i > j) == lower ? input(i, j) : conjugate(input(j, i));
  });
  F scale = normalize(a), negligible = kEpsilon<F> / 8;
  if (!isfinite(scale)) {
    vectors.fill_with(number<T>(scale * 0)), values.fill_with(scale * 0), info.fill_with(1);
    return;
  }
  v = v.transposed();
  v.fill([](int i, int j) { return number<T>(i == j); });
  int has_rotated = 1;
  EACH_IN_TURN(sweep, kMostSweeps) {
    has_rotated = 0;
    EACH_IN_TURN(round, a.rows - 1) {
      tangents.fill([&](int table, int) {
        Pair pair(a.rows, round, table);
        T g = a(pair.p, pair.q);
        has_rotated |= magnitude(g) > negligible;
        return magnitude(g) > negligible ? tangent(real(a(pair.p, pair.p)), real(a(pair.q, pair.q)), g) : T{};
      });
      rotate_both_sides(a, tangents, round);
      EACH_BY_WARP(table, tangents.rows) {
        Pair pair(a.rows, round, table);
        Rotation<T> rotation(tangents(table));
        EACH_BY_LANE(i, v.rows) rotation.apply(v(i, pair.p), v(i, pair.q));
      }
      __syncthreads();
    }
    if (!(has_rotated = block_max(has_rotated))) break;
  }
  sort_places(order, [&](int i) { return real(a(i, i)); });
  values.fill([&](int i, int) { return real(a(order(i), order(i))) * scale; });
  vectors.fill([&](int i, int j) { return v(i, order(j)); });
  info.fill_with(has_rotated);
}

// Rotates the columns of w until they are orthogonal, and those of v with them. Says if it got there.
template <class T> inline bool orthogonalize(Matrix<T> w, Matrix<T> v) {
  typedef Real<T> F;
  EACH_IN_TURN(sweep, kMostSweeps) {
    int has_rotated = 0;
    EACH_IN_TURN(round, w.columns - 1) {
      EACH_BY_WARP(table, w.columns / 2) {
        Pair pair(w.columns, round, table);
        F a = 0, b = 0;
        T g = {};
        EACH_BY_LANE(i, w.rows) {
          T p = w(i, pair.p), q = w(i, pair.q);
          a += squared(p), b += squared(q), g = g + conjugate(p) * q;
        }
        a = warp_sum(a), b = warp_sum(b), g = warp_sum(g);
        // A column of rounding errors alone has no direction to speak of.
        if (min(a, b) < squared(kEpsilon<F> / 8) || magnitude(g) <= 2 * kEpsilon<F> * sqrt(a * b)) continue;
        Rotation<T> rotation(tangent(a, b, g));
        EACH_BY_LANE(i, w.rows) rotation.apply(w(i, pair.p), w(i, pair.q));
        EACH_BY_LANE(i, v.rows) rotation.apply(v(i, pair.p), v(i, pair.q));
        has_rotated = 1;
      }
      __syncthreads();
    }
    if (!block_max(has_rotated)) return true;
  }
  return false;
}

// The values descend, and `info` is as for eigh. A wide matrix is transposed, so that W = A V is tall.
// The QR of W gives U, which is then orthogonal and complete whatever the rank.
template <class T>
inline void svd(Matrix<const T> input, Matrix<T> kept, Matrix<Real<T>> values, Matrix<T> left, Matrix<T> right, Matrix<int> info,
                Matrix<T> w, Matrix<T> v, Matrix<T> taus, Matrix<Real<T>> norms, Matrix<int> order, bool wants_vectors) {
  bool is_wide = input.rows < input.columns;
  Matrix<const T> a = input.transposed(is_wide);
  Matrix<T> u = is_wide ? right.transposed() : left, v_conjugate = is_wide ? left : right.transposed();
  w = w.transposed(), v = v.transposed();
  w.fill([&](int i, int j) { return j < a.columns ? a(i, j) : T{}; });
  Real<T> scale = normalize(w);
  bool has_converged = isfinite(scale);
  if (has_converged) {
    v.fill([](int i, int j) { return number<T>(i == j); });
    has_converged = orthogonalize(w, v);
    EACH_BY_WARP(j, a.columns) {
      Real<T> unit, norm = scaled_norm(w.from(0, j), unit);
      if (threadIdx.x % 32 == 0) norms(j) = norm * unit;
    }
    __syncthreads();
    sort_places(order, [&](int j) { return -norms(j); });
  }
  values.fill([&](int j, int) { return has_converged ? norms(order(j)) * scale : scale * 0; });
  if (has_converged && wants_vectors) {
    Matrix<T> sorted = kept.transposed(is_wide);
    sorted.fill([&](int i, int j) { return w(i, order(j)); });
    qr_in_place(sorted, taus);
    u.fill([&](int i, int j) { return number<T>(i != j ? 0 : j < a.columns && real(sorted(j, j)) < 0 ? -1 : 1); });
    apply_reflectors(sorted, taus, u, false);
    v_conjugate.fill([&](int i, int j) { return conjugate(v(i, order(j))); });
  } else {
    left.fill_with(number<T>(scale * 0)), right.fill_with(number<T>(scale * 0));
  }
  kept.fill(input);
  info.fill_with(!has_converged);
}

}  // namespace linalg
