typedef signed char s8;
typedef short s16;
typedef int s32;
typedef long long s64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

template <class T> struct alignas(2 * sizeof(T)) Complex { T re, im; };
typedef Complex<float> c64;
typedef Complex<double> c128;

template <class To, class From> inline To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From), "bit_cast needs types of one size");
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// Vectors move as whole words; the compiler would split an array of narrower elements.
template <int Bytes> struct Words;
template <> struct Words<1> { typedef u8 type; };
template <> struct Words<2> { typedef u16 type; };
template <> struct Words<4> { typedef u32 type; };
template <> struct Words<8> { typedef uint2 type; };
template <> struct Words<16> { typedef uint4 type; };
template <class T, int N> struct alignas(sizeof(T) * N) Vector { T at[N]; };

template <int N, class T> inline Vector<T, N> load_vector(const T* address) {
  typedef typename Words<sizeof(T) * N>::type Word;
  return bit_cast<Vector<T, N>>(*reinterpret_cast<const Word*>(address));
}

template <int N, class T> inline void store_vector(T* address, Vector<T, N> vector) {
  typedef typename Words<sizeof(T) * N>::type Word;
  *reinterpret_cast<Word*>(address) = bit_cast<Word>(vector);
}

// For Blackwell, NVVM 12.9 can split a sum that it knows not to be negative, and then widen its
// negative constant as unsigned. Widening the rest first leaves it nothing to split.
#if __CUDA_ARCH__ >= 1000
typedef long long Offset;
#else
typedef int Offset;
#endif

extern __shared__ __align__(16) char dynamic_shared[];

template <class T> inline T shuffle(T value, int lane) { return T(__shfl_sync(~0u, value, lane)); }
template <class T> inline Complex<T> shuffle(Complex<T> value, int lane) {
  return {shuffle(value.re, lane), shuffle(value.im, lane)};
}
