// The tests' kernels, as both OpenCL C and CUDA. `mock.rs` has them in Rust.
#ifdef __CUDACC__
#define KERNEL extern "C" __global__ void
#define GLOBAL
#define HELPER __device__
#define LOCAL(axis, letter) threadIdx.letter
#define ITEM(axis, letter) ((u64)blockIdx.letter * blockDim.letter + threadIdx.letter)
typedef unsigned long long u64;
#else
#define KERNEL kernel void
#define GLOBAL global
#define HELPER
#define LOCAL(axis, letter) get_local_id(axis)
#define ITEM(axis, letter) get_global_id(axis)
typedef ulong u64;
#endif

KERNEL count(GLOBAL u64 *out, u64 len, u64 first) {
  if (ITEM(0, x) < len) out[ITEM(0, x)] = first + ITEM(0, x);
}

KERNEL add(GLOBAL u64 *out, u64 len, GLOBAL const u64 *in) {
  if (ITEM(0, x) < len) out[ITEM(0, x)] += in[ITEM(0, x)];
}

KERNEL raise(GLOBAL u64 *out, u64 len, u64 amount) {
  if (ITEM(0, x) < len) out[ITEM(0, x)] += amount;
}

KERNEL label(GLOBAL u64 *out, u64 rows, u64 columns) {
  u64 row = ITEM(0, x), column = ITEM(1, y);
  if (row < rows && column < columns) out[row + column * rows] = 100 * row + column;
}

// Reverses each group of eight, through the group's own memory.
#ifdef __CUDACC__
KERNEL mirror(u64 *out) {
  extern __shared__ u64 group[];
  group[LOCAL(0, x)] = out[ITEM(0, x)];
  __syncthreads();
#else
KERNEL mirror(global u64 *out, local u64 *group) {
  group[LOCAL(0, x)] = out[ITEM(0, x)];
  barrier(CLK_LOCAL_MEM_FENCE);
#endif
  out[ITEM(0, x)] = group[7 - LOCAL(0, x)];
}

HELPER u64 stir(u64 hash) {
  hash = hash * 0x9e3779b97f4a7c15UL + 1;
  return hash ^ hash >> 31;
}

// These two are the work of the runtime's random programs, and run on one item.
KERNEL digest(GLOBAL u64 *state, GLOBAL const u64 *in, u64 len) {
  if (ITEM(0, x) > 0) return;
  u64 hash = stir(*state);
  for (u64 i = 0; i < len; i++) hash = stir(hash ^ in[i]);
  *state = hash;
}

KERNEL change(GLOBAL u64 *out, u64 len, GLOBAL const u64 *state, u64 how) {
  if (ITEM(0, x) > 0) return;
  u64 hash = *state;
  for (u64 i = 0; i < len; i++) {
    hash = stir(hash);
    out[i] = how == 0 ? hash : how == 1 ? stir(out[i] ^ hash) : out[i] + hash;
  }
}
