#include "row/cpu/kernels.h"

#include "ops/layer_norm/program.h"

FUSEGRAD_CPU_KERNELS(fusegrad::layer_norm::Forward);
FUSEGRAD_CPU_KERNELS(fusegrad::layer_norm::Backward);
