// `.ci/ptx` makes axpy.ptx from this.
extern "C" __global__ void axpy(float a, const float *x, float *y, size_t len) {
  size_t i = (size_t)blockIdx.x * blockDim.x + threadIdx.x;
  if (i < len) y[i] += a * x[i];
}
