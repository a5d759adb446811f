#include "ops/matmul/blas.h"

#include <algorithm>

#include "core/copy.h"
#include "core/layout.h"
#include "core/workspace.h"
#include "ops/matmul/direct/sum_rows.h"
#include "ops/matmul/plan.h"

namespace fusegrad::matmul::blas {
namespace {

// A tensor where it lies, and a contiguous one of the same shape.
struct Rearranged {
  OutputView original;
  OutputView temporary;
};

// Gives a tensor, such as `&Axis::a`, new strides in the plan, and memory for them.
Rearranged rearrange(Plan& plan, int64_t Axis::*tensor, const void* data, DType dtype,
                     Workspace& workspace) {
  std::vector<Axis>* rows = tensor == &Axis::b ? &plan.k : &plan.m;
  std::vector<Axis>* columns = tensor == &Axis::a ? &plan.k : &plan.n;
  // A copy that keeps the contiguous axis is the quick one.
  if (tensor != &Axis::c && !rows->empty() && rows->back().*tensor == 1) std::swap(rows, columns);
  std::vector<Axis*> axes;
  for (std::vector<Axis>* group : {&plan.loops, &plan.batch, rows, columns}) {
    for (Axis& axis : *group) {
      if (axis.*tensor != 0 || group == rows || group == columns) axes.push_back(&axis);
    }
  }
  TensorSpec spec{dtype};
  Dims strides;
  for (const Axis* axis : axes) {
    spec.sizes.push_back(axis->size);
    strides.push_back(axis->*tensor);
  }
  const OutputView temporary(workspace.allocate(spec.numel() * size_of(dtype)), spec);
  for (size_t i = 0; i < axes.size(); ++i) axes[i]->*tensor = temporary.strides[i];
  return {{const_cast<void*>(data), spec, strides}, temporary};
}

}  // namespace

void run(const Context& context, const Gemm& gemm, const Contraction& problem, Plan plan) {
  Workspace workspace(context);
  const DType dtype = problem.dtype;
  const auto operand = [&](bool copies, int64_t Axis::*tensor, const void* data) {
    if (!copies) return data;
    const Rearranged copied = rearrange(plan, tensor, data, dtype, workspace);
    copy(context, copied.temporary, copied.original);
    return copied.temporary.data;
  };
  const void* a = operand(plan.copies[0], &Axis::a, problem.a);
  const void* b = operand(plan.copies[1], &Axis::b, problem.b);
  const void* c = problem.c;
  Rearranged result;
  if (plan.copies[2]) {
    result = rearrange(plan, &Axis::c, problem.c, dtype, workspace);
    c = result.temporary.data;
  } else if (plan.partials > 1) {
    c = workspace.allocate(plan.partials * problem.results() * size_of(dtype));
  }

  const auto count = Contraction::size_of;
  const auto matrices = [&](int64_t Axis::*tensor, bool conjugated) {
    GemmCall::Matrices found = matrices_of(plan, tensor).value_or(GemmCall::Matrices{});
    found.conjugated = conjugated;
    return found;
  };
  GemmCall call{dtype,
                count(plan.batch),
                count(plan.m),
                count(plan.n),
                count(plan.k),
                matrices(&Axis::a, problem.conjugates_a),
                matrices(&Axis::b, problem.conjugates_b),
                matrices(&Axis::c, false),
                problem.bias};
  for (int64_t index = 0; index < count(plan.loops); ++index) {
    const auto at = [&](const void* data, int64_t Axis::*tensor) {
      int64_t offset = 0;
      int64_t rest = index;
      for (auto axis = plan.loops.rbegin(); axis != plan.loops.rend(); rest /= axis++->size) {
        offset += rest % axis->size * (*axis).*tensor;
      }
      return static_cast<const char*>(data) + offset * size_of(dtype);
    };
    call.a.data = at(a, &Axis::a);
    call.b.data = at(b, &Axis::b);
    call.c.data = at(c, &Axis::c);
    gemm(call);
  }
  if (plan.copies[2]) copy(context, result.original, result.temporary);
  if (plan.partials > 1) {
    matmul::run(context, in_real_parts({c, dtype, plan.partials, problem.results(),
                                        problem.results(), problem.c, dtype}));
  }
}

}  // namespace fusegrad::matmul::blas
