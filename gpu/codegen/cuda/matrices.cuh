// Matrices in global memory, each of which one block of whole warps works on.

#define EACH(i, start, count, step) _Pragma("unroll 1") for (int i = start; i < count; i += step)
#define EACH_IN_TURN(i, count) EACH(i, 0, count, 1)
#define EACH_BY_THREAD(i, count) EACH(i, threadIdx.x, count, blockDim.x)
#define EACH_BY_WARP(i, count) EACH(i, threadIdx.x / 32, count, blockDim.x / 32)
#define EACH_BY_LANE(i, count) EACH(i, threadIdx.x % 32, count, 32)

namespace linalg {

// Real and complex numbers alike.
template <class F> inline F real(F a) { return a; }
template <class F> inline F real(Complex<F> a) { return a.re; }
template <class F> inline F imag(F) { return 0; }
template <class F> inline F imag(Complex<F> a) { return a.im; }
template <class F> inline F conjugate(F a) { return a; }
template <class F> inline Complex<F> conjugate(Complex<F> a) { return complex_conjugate(a); }
template <class F> inline F squared(F a) { return a * a; }
template <class F> inline F squared(Complex<F> a) { return fma(a.re, a.re, a.im * a.im); }
template <class T> using Real = decltype(real(T{}));
template <class T> inline T number(Real<T> a) { return T{a}; }

COMPLEX_FUNCTION operator+(Complex<F> a, Complex<F> b) { return complex_add(a, b); }
COMPLEX_FUNCTION operator-(Complex<F> a, Complex<F> b) { return complex_subtract(a, b); }
COMPLEX_FUNCTION operator*(Complex<F> a, Complex<F> b) { return complex_multiply(a, b); }
COMPLEX_FUNCTION operator/(Complex<F> a, Complex<F> b) { return complex_divide(a, b); }
COMPLEX_FUNCTION operator*(Complex<F> a, F b) { return {a.re * b, a.im * b}; }
COMPLEX_FUNCTION operator/(Complex<F> a, F b) { return {a.re / b, a.im / b}; }

template <class F> constexpr F kEpsilon = sizeof(F) == 4 ? 0x1p-23 : 0x1p-52;
template <class F> inline F larger(F a, F b) { return a > b || a != a ? a : b; }  // Keeps a NaN.
template <class T> inline Real<T> magnitude(T a) { return larger(fabs(real(a)), fabs(imag(a))); }

// Dividing by it is exact, and makes the squares of numbers up to `largest` safe to sum.
inline float power_of_two_below(float largest) {
  return bit_cast<float>(max(bit_cast<u32>(largest) & 0xffu << 23, 1u << 23));
}
inline double power_of_two_below(double largest) {
  return bit_cast<double>(max(bit_cast<u64>(largest) & 0x7ffull << 52, 1ull << 52));
}

template <class T> inline void exchange(T& a, T& b) {
  T kept = a;
  a = b, b = kept;
}

// A vector is a matrix of one column, and a scalar a matrix of one element.
template <class T> struct Matrix {
  T* data;
  int rows, columns, row_stride, column_stride;

  T& operator()(int i, int j = 0) const { return data[i * row_stride + j * column_stride]; }
  Matrix transposed(bool wanted = true) const {
    return wanted ? Matrix{data, columns, rows, column_stride, row_stride} : *this;
  }
  Matrix from(int i, int j) const { return {&(*this)(i, j), rows - i, columns - j, row_stride, column_stride}; }

  // Sets every element to `value(i, j)`, for the whole block to see.
  template <class Value> void fill(Value value) const {
    EACH_BY_THREAD(at, rows * columns) {
      int i = at / max(columns, 1), j = at - i * columns;
      (*this)(i, j) = value(i, j);
    }
    __syncthreads();
  }
  void fill_with(T value) const { fill([&](int, int) { return value; }); }
};

// This block's matrix of a batch.
template <class T> inline Matrix<T> matrix(T* batch, int rows, int columns) {
  return {batch + s64(blockIdx.x) * rows * columns, rows, columns, columns, 1};
}

// Every lane gets the same bits from these.
template <class T> inline T warp_sum(T x) {
  for (int distance = 16; distance; distance /= 2) x = x + shuffle(x, threadIdx.x % 32 ^ distance);
  return x;
}
template <class F> inline F warp_max(F x) {
  for (int distance = 16; distance; distance /= 2) x = larger(x, shuffle(x, threadIdx.x % 32 ^ distance));
  return x;
}
template <class F> inline F block_max(F x) {
  __shared__ F of_warps[32];
  x = warp_max(x);
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = x;
  __syncthreads();
  x = warp_max(of_warps[threadIdx.x % 32 % (blockDim.x / 32)]);
  __syncthreads();
  return x;
}

// The first place of the greatest key, none of which is negative. A NaN never wins.
template <class Key> inline int warp_argmax(int count, Key key) {
  decltype(+key(0)) best = -1;
  int place = 0;
  EACH_BY_LANE(i, count) {
    if (auto value = key(i); value > best) best = value, place = i;
  }
  auto greatest = warp_max(best);
  return -warp_max(best == greatest ? -place : -count);
}

}  // namespace linalg
