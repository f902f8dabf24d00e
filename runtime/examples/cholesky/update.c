// C = C − A Bᵀ for column-major tiles with no gaps, as both OpenCL C and CUDA. `.ci/ptx` makes update.ptx from it.
// It is a plain kernel, to show the way: for speed, call cuBLAS or CLBlast on the raw queue.
#ifdef __CUDACC__
#define KERNEL extern "C" __global__ void
#define GLOBAL
#define SHARED __shared__
#define SYNC __syncthreads()
#define LOCAL(axis, letter) threadIdx.letter
#define GROUP(axis, letter) blockIdx.letter
#else
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#define KERNEL kernel void
#define GLOBAL global
#define SHARED local
#define SYNC barrier(CLK_LOCAL_MEM_FENCE)
#define LOCAL(axis, letter) get_local_id(axis)
#define GROUP(axis, letter) get_group_id(axis)
#endif

#define SIDE 16

// C has `rows` and `columns`, and A and B have `depth` columns. The groups are SIDE × SIDE.
KERNEL update(GLOBAL double *c, GLOBAL const double *a, GLOBAL const double *b, unsigned rows, unsigned columns, unsigned depth) {
  SHARED double left[SIDE][SIDE], right[SIDE][SIDE];
  size_t i = LOCAL(0, x), j = LOCAL(1, y), row = GROUP(0, x) * SIDE + i, first_column = GROUP(1, y) * SIDE;
  double sum = 0;
  for (size_t k = 0; k < depth; k += SIDE) {
    left[j][i] = row < rows && k + j < depth ? a[row + (k + j) * rows] : 0;
    right[j][i] = first_column + i < columns && k + j < depth ? b[first_column + i + (k + j) * columns] : 0;
    SYNC;
    for (int step = 0; step < SIDE; step++) sum += left[step][i] * right[step][j];
    SYNC;
  }
  if (row < rows && first_column + j < columns) c[row + (first_column + j) * rows] -= sum;
}
