#include "ops/add_norm/program.h"
#include "row/cuda/kernels.h"

FUSEGRAD_CUDA_KERNELS(fusegrad::add_norm::Forward<false>);
FUSEGRAD_CUDA_KERNELS(fusegrad::add_norm::Forward<true>);
FUSEGRAD_CUDA_KERNELS(fusegrad::add_norm::Backward<false>);
FUSEGRAD_CUDA_KERNELS(fusegrad::add_norm::Backward<true>);
