// Hopper's products by four warps at once, and the copies and barriers that feed them.

// Swizzles work on the bits of an address. A kernel that uses them shadows `dynamic_shared`.
extern __shared__ __align__(1024) char aligned_shared[];

// Rows of 16-byte chunks, as wgmma reads and a tensor copy writes them: in panels at most 128 bytes
// wide, each of which is swizzled. A row runs along the depth, unless the tile is transposed.
template <int Rows, int Chunks, bool Transposed> struct PanelTile {
  static constexpr u32 Width = Chunks < 8 ? Chunks : 8, Pitch = 16 * Width, Panel = Rows * Pitch;
  char* base;

  char* chunk(u32 row, u32 column) const {
    const u32 key = row * Width / 8 % Width;
    return base + column / Width * Panel + row * Pitch + (column % Width ^ key) * 16;
  }

  // For the product's rows or columns from `first` on, by two chunks of depth.
  u64 descriptor(u32 first, u32 step) const {
    const u32 row = Transposed ? step * 16 : first, column = Transposed ? first / 8 : step * 2;
    const u32 start = shared_address(base) + column / Width * Panel + row * Pitch + column % Width * 16;
    constexpr u32 leading = Transposed ? Panel : 16, swizzle = Width == 8 ? 1 : Width == 4 ? 2 : 3;
    return u64(swizzle << 30 | 8 * Pitch / 16) << 32 | (leading / 16 << 16 | start / 16 & 0x3fff);
  }
};

// Lets wgmma see what this thread has stored in shared memory.
inline void publish_tiles() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The compiler must not move a use of these registers across this point.
inline void pin(float& x) { asm volatile("" : "+f"(x) :: "memory"); }
inline void pin(u32& x) { asm volatile("" : "+r"(x) :: "memory"); }
inline void pin(uint4& x) { pin(x.x), pin(x.y), pin(x.z), pin(x.w); }
template <class T, int N> inline void pin(T (&array)[N]) {
#pragma unroll
  for (int n = 0; n < N; ++n) pin(array[n]);
}

inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
inline void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int Pending> inline void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(Pending) : "memory");
}

template <int Count> inline void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(Count));
}
template <int Count> inline void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(Count));
}

struct alignas(64) TensorMap { u64 opaque[16]; };

// Stages that one thread fills by tensor copies, and some warps empty. Each has two mbarriers.
template <int Stages> struct Ring {
  u32 barriers, stage, phase;

  u32 full(u32 n) const { return barriers + 8 * n; }
  u32 empty(u32 n) const { return barriers + 8 * (Stages + n); }

  void start(u32 warps) const {
    for (int n = 0; n < Stages; ++n) {
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" :: "r"(full(n)) : "memory");
      asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(empty(n)), "r"(warps) : "memory");
    }
    publish_tiles();
  }

  static void wait(u32 barrier, u32 parity) {
    asm volatile("{ .reg .pred over; again:\n"
                 "mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;\n"
                 "@!over bra again; }" :: "r"(barrier), "r"(parity) : "memory");
  }

  // A new mbarrier counts as having ended the phase before its first.
  void claim(u32 bytes) const {
    wait(empty(stage), phase ^ 1);
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 :: "r"(full(stage)), "r"(bytes) : "memory");
  }

  void copy(char* target, const TensorMap& map, int x, int y, int z) const {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3, %4}], [%5];"
                 :: "r"(shared_address(target)), "l"(&map), "r"(x), "r"(y), "r"(z), "r"(full(stage))
                 : "memory");
  }

  void await() const { wait(full(stage), phase); }

  void advance() {
    if (++stage == Stages) stage = 0, phase ^= 1;
  }

  // Hands back the stage before the current one.
  void release() const {
    if (threadIdx.x % 32 == 0) {
      asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];"
                   :: "r"(empty(stage ? stage - 1 : Stages - 1)) : "memory");
    }
  }
};
