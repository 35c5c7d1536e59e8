// All of the engine's GPU kernels. `.ci/compile-kernels` makes kernels.ptx of this, which the driver compiles for its GPU.

#ifdef __CUDACC__
#include "instructions.cuh"
#endif

#include "layout.cuh"

#include "attention.cuh"
#include "peaks.cuh"
#include "product.cuh"
#include "rows.cuh"
