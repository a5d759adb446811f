#include "row/cpu/kernels.h"

#include "ops/norm_multiply_dropout/program.h"

FUSEGRAD_CPU_KERNELS(fusegrad::gate::Forward<false>);
FUSEGRAD_CPU_KERNELS(fusegrad::gate::Forward<true>);
FUSEGRAD_CPU_KERNELS(fusegrad::gate::Backward<false>);
FUSEGRAD_CPU_KERNELS(fusegrad::gate::Backward<true>);
