#include "row/cpu/kernels.h"

#include "ops/var_mean/program.h"

FUSEGRAD_CPU_KERNELS(fusegrad::var_mean::AlongRows);
FUSEGRAD_CPU_KERNELS(fusegrad::var_mean::RowGradient);
