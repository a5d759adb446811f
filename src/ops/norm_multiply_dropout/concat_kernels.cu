#include "ops/norm_multiply_dropout/program.h"
#include "row/cuda/kernels.h"

FUSEGRAD_CUDA_KERNELS(fusegrad::gate::Forward<true>);
FUSEGRAD_CUDA_KERNELS(fusegrad::gate::Backward<true>);
