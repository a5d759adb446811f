#include "ops/layer_norm/program.h"
#include "row/cuda/kernels.h"

FUSEGRAD_CUDA_KERNELS(fusegrad::layer_norm::Forward);
FUSEGRAD_CUDA_KERNELS(fusegrad::layer_norm::Backward);
