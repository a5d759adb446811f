#include "ops/var_mean/program.h"
#include "row/cuda/kernels.h"

FUSEGRAD_CUDA_KERNELS(fusegrad::var_mean::AlongRows);
FUSEGRAD_CUDA_KERNELS(fusegrad::var_mean::RowGradient);
