// Matrix products from shared memory. A warp's sums are fragments of 16 by 8, in the layout of
// mma.sync: lane 4g + t holds columns 2t and 2t + 1 of rows g and g + 8.

inline u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Copies 16 bytes, or writes zeros if the source is not `valid`.
inline void copy_async(void* target, const void* source, bool valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :: "r"(shared_address(target)), "l"(source), "r"(valid ? 16 : 0) : "memory");
}
inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int Pending> inline void await_copies() {
  asm volatile("cp.async.wait_group %0;" :: "n"(Pending) : "memory");
}

// Rows of 16-byte chunks, permuted so that 8 chunks along a row, or down 8 rows, cover all the
// banks. A row runs along the product's depth, unless the tile is transposed.
template <int Chunks, bool Transposed> struct FactorTile {
  char* base;

  static u32 offset(u32 row, u32 column) {
    const u32 key = (Chunks >= 8 ? (row & 3) << 1 : Chunks == 4 ? row & 2 : 0) | (row >> 2 & 1);
    return (row * Chunks + (column ^ key)) * 16;
  }

  char* chunk(u32 row, u32 column) const { return base + offset(row, column); }

  // The permutation repeats after 8 rows, so `first_row` costs only a constant.
  u32 address(u32 first_row, u32 row, u32 column) const {
    return shared_address(base) + offset(row, column) + first_row * Chunks * 16;
  }

  // 16 rows or columns of the product from `first` on, by two chunks of depth. The four parts come
  // in the order that puts each mma's registers side by side: by depth first for the right factor.
  template <bool IsRight> uint4 fragment(u32 first, u32 step) const {
    const u32 lane = threadIdx.x % 32;
    const u32 outer = IsRight ? lane / 16 : lane / 8 % 2, depth = IsRight ? lane / 8 % 2 : lane / 16;
    uint4 r;
    if constexpr (Transposed) {
      const u32 row = address(step * 16, depth * 8 + lane % 8, first / 8 + outer);
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w) : "r"(row) : "memory");
    } else {
      const u32 row = address(first, outer * 8 + lane % 8, step * 2 + depth);
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w) : "r"(row) : "memory");
    }
    return r;
  }
};

#define HLOCHECK_MMA(Name, Sum, constraint, form)                                               \
  struct Name {                                                                                 \
    static uint4 prepared(uint4 fragment) { return fragment; }                                  \
    static void add(Sum (&c)[4], uint4 a, u32 b0, u32 b1) {                                     \
      asm volatile("mma.sync.aligned." form                                                     \
                   " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"           \
                   : constraint(c[0]), constraint(c[1]), constraint(c[2]), constraint(c[3])     \
                   : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));                 \
    }                                                                                           \
  };
HLOCHECK_MMA(mma_f16, float, "+f", "m16n8k16.row.col.f32.f16.f16.f32")
HLOCHECK_MMA(mma_bf16, float, "+f", "m16n8k16.row.col.f32.bf16.bf16.f32")
HLOCHECK_MMA(mma_s8, u32, "+r", "m16n8k32.row.col.s32.s8.s8.s32")
HLOCHECK_MMA(mma_truncated, float, "+f", "m16n8k8.row.col.f32.tf32.tf32.f32")

struct mma_tf32 : mma_truncated {
  static u32 rounded(u32 bits) {
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
    return bits;
  }
  static uint4 prepared(uint4 f) { return {rounded(f.x), rounded(f.y), rounded(f.z), rounded(f.w)}; }
};

template <class Mma, class Sum, int M, int N, class B>
inline void multiply_step(Sum (&sums)[M][N][4], const uint4* left, B b, u32 column, int step) {
#pragma unroll
  for (int n = 0; n < N; n += 2) {
    const uint4 right = Mma::prepared(b.template fragment<true>(column + n * 8, step));
#pragma unroll
    for (int m = 0; m < M; ++m) {
      Mma::add(sums[m][n], left[m], right.x, right.y);
      Mma::add(sums[m][n + 1], left[m], right.z, right.w);
    }
  }
}

// Adds the product of `a`, from `row` on, and `b`, from `column` on, to a warp's sums.
template <class Mma, int Steps, class Sum, int M, int N, class A, class B>
inline void multiply_tiles(Sum (&sums)[M][N][4], A a, u32 row, B b, u32 column) {
  // A whole stage, so that a thread's addresses are worked out once. More would compile slowly.
#pragma unroll 4
  for (int step = 0; step < Steps; ++step) {
    uint4 left[M];
#pragma unroll
    for (int m = 0; m < M; ++m) left[m] = Mma::prepared(a.template fragment<false>(row + m * 16, step));
    multiply_step<Mma>(sums, left, b, column, step);
  }
}

// The same for 16 rows that are already in registers.
template <class Mma, int Steps, class Sum, int N, class B>
inline void multiply_tiles_from(Sum (&sums)[1][N][4], const uint4 (&a)[Steps], B b) {
#pragma unroll
  for (int step = 0; step < Steps; ++step) multiply_step<Mma>(sums, a + step, b, 0, step);
}

// The same without tensor cores, and in order of depth.
template <int Chunks, class T, int M, int N, class A, class B, class MultiplyAdd>
inline void multiply_tiles_plainly(T (&sums)[M][N][4], A a, u32 row, B b, u32 column, MultiplyAdd f) {
  constexpr int Lanes = 16 / sizeof(T);
  const u32 g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
#pragma unroll 1
  for (int chunk = 0; chunk < Chunks; ++chunk) {
    Vector<T, Lanes> left[2 * M];
#pragma unroll
    for (int i = 0; i < 2 * M; ++i) left[i] = load_vector<Lanes>((const T*)a.chunk(row + i * 8 + g, chunk));
#pragma unroll
    for (int j = 0; j < 2 * N; ++j) {
      const auto right = load_vector<Lanes>((const T*)b.chunk(column + j / 2 * 8 + t * 2 + j % 2, chunk));
#pragma unroll
      for (int i = 0; i < 2 * M; ++i) {
        T& sum = sums[i / 2][j / 2][i % 2 * 2 + j % 2];
#pragma unroll
        for (int k = 0; k < Lanes; ++k) sum = f(left[i].at[k], right.at[k], sum);
      }
    }
  }
}

template <class T> inline void store_pair(T* address, T first, T second) {
  if constexpr (sizeof(T) <= 8) {
    store_vector(address, Vector<T, 2>{{first, second}});
  } else {
    address[0] = first;
    address[1] = second;
  }
}

// `Exponent` is the mask of a 16-bit float's exponent.
template <u32 Exponent, class T, int N> inline bool all_finite(Vector<T, N> v) {
  u32 found = 0;
#pragma unroll
  for (int n = 0; n < N; n += sizeof(T) == 2 ? 2 : 1) {
    if constexpr (sizeof(T) == 2) {
      const u32 word = v.at[n] | u32(v.at[n + (N > 1)]) << 16;
      found |= (word & Exponent * 0x10001) + (0x8000 - Exponent) * 0x10001 & 0x80008000;
    } else {
      found |= !isfinite(v.at[n]);
    }
  }
  return !found;
}

// Whether it holds in every thread. Another barrier must come before `votes` is used again.
template <int Warps> inline bool holds_in_block(bool holds, char* votes) {
  holds = __all_sync(~0u, holds);
  if (threadIdx.x % 32 == 0) ((u32*)votes)[threadIdx.x / 32] = holds;
  __syncthreads();
#pragma unroll
  for (int warp = 0; warp < Warps; ++warp) holds &= ((u32*)votes)[warp];
  return holds;
}

// A block's sums, as lines of `Width`: its rows, or its columns if it is transposed. They are
// permuted so that fragments are written, and lines read, without bank conflicts.
template <class T, int Width, bool Transposed> struct SumTile {
  T* base;

  T* at(u32 line, u32 place) const {
    constexpr u32 Banks = 128 / sizeof(T), Group = Transposed ? Banks / 4 : 8;
    const u32 key = line / (Transposed || Width < Banks ? 2 : 1) * Group % Banks;
    return base + ((line * Width + place) ^ (sizeof(T) < 4 ? 0 : key));
  }

  template <int M, int N> void store(T (&sums)[M][N][4], u32 row, u32 column) const {
    store_part<0, N>(sums, row, column);
  }

  template <int First, int Count, int M, int N>
  void store_part(T (&sums)[M][N][4], u32 row, u32 column) const {
#pragma unroll
    for (int i = 0; i < 2 * M; ++i) {
#pragma unroll
      for (int n = 0; n < Count; ++n) {
        const u32 r = row + i * 8 + threadIdx.x % 32 / 4, c = column + n * 8 + threadIdx.x % 4 * 2;
        const T first = sums[i / 2][First + n][i % 2 * 2], second = sums[i / 2][First + n][i % 2 * 2 + 1];
        if constexpr (Transposed) {
          *at(c, r) = first;
          *at(c + 1, r) = second;
        } else {
          store_pair(at(r, c), first, second);
        }
      }
    }
  }
};
