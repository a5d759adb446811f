#include "row/cpu/kernels.h"

#include "ops/add_norm/program.h"

FUSEGRAD_CPU_KERNELS(fusegrad::add_norm::Forward<false>);
FUSEGRAD_CPU_KERNELS(fusegrad::add_norm::Forward<true>);
FUSEGRAD_CPU_KERNELS(fusegrad::add_norm::Backward<false>);
FUSEGRAD_CPU_KERNELS(fusegrad::add_norm::Backward<true>);
