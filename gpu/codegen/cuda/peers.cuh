inline void store_release(u32* address, u32 value) {
#if __CUDA_ARCH__ >= 700
  asm volatile("st.release.sys.global.u32 [%0], %1;" ::"l"(address), "r"(value) : "memory");
#else
  __threadfence_system();
  *reinterpret_cast<volatile u32*>(address) = value;
#endif
}

inline u32 load_acquire(const u32* address) {
  u32 value;
#if __CUDA_ARCH__ >= 700
  asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
#else
  value = *reinterpret_cast<const volatile u32*>(address);
  __threadfence_system();
#endif
  return value;
}

// Wait until the block of this number has come this far on every device of the group.
// Thread n tells device n, then listens for it. `epoch` counts launches, so flags are never reset.
// The host sets `aborted` when another device has failed and will never come.
inline void peer_barrier(u32* their_flags, const u32* own_flags, const u32* aborted, int rank, int peers, u32 epoch) {
  __syncthreads();
  if (threadIdx.x < peers) {
    store_release(their_flags + blockIdx.x * peers + rank, epoch);
    const u32* flag = own_flags + blockIdx.x * peers + threadIdx.x;
    while (s32(load_acquire(flag) - epoch) < 0 && !*reinterpret_cast<const volatile u32*>(aborted)) {}
  }
  __syncthreads();
}
