// Gives the tensor-core kernels their tile maps and their room for partial results.
#include "core/compiler.h"
#include "core/workspace.h"
#include "ops/matmul/sum_rows.h"
#include "ops/matmul/tiled/plan.h"

namespace fusegrad::matmul::tiled {
namespace {

// The results of a sum that is split. They are dense, and each part has their layout.
class SplitSums {
 public:
  SplitSums(const Context& context, int splits)
      : context_(context), workspace_(context), splits_(splits) {}

  Parts parts_of(Result result, int64_t count) {
    if (result.data == nullptr || splits_ == 1)
      return {result.data, result.dtype == DType::kFloat32};
    void* partials = workspace_.allocate(splits_ * count * int64_t{sizeof(float)});
    sums_.push_back({partials, DType::kFloat32, splits_, count, count, result.data, result.dtype});
    return {partials, true, count};
  }

  void add_up() const {
    for (const SumRows& sum : sums_) matmul::run(context_, sum);
  }

 private:
  const Context& context_;
  Workspace workspace_;
  int splits_;
  std::vector<SumRows> sums_;
};

}  // namespace

void run(const Context& context, const Contraction& problem, const ReducePlan& plan,
         Result row_sums) {
  if constexpr (kCudaBuilt) {
    Reduce pass = plan.pass;
    SplitSums sums(context, pass.splits);
    pass.a.map = cuda::map_tiles(plan.a);
    pass.b.map = cuda::map_tiles(plan.b);
    pass.c = sums.parts_of({problem.c, problem.c_dtype()}, problem.results());
    pass.row_sums = sums.parts_of(row_sums, pass.m);
    run(context, problem.dtype, pass);
    sums.add_up();
  }
}

void run(const Context& context, DType dtype, const BackwardPlan& plan, Result d_bias) {
  if constexpr (kCudaBuilt) {
    Backward pass = plan.pass;
    SplitSums sums(context, pass.splits);
    pass.g = cuda::map_tiles(plan.g);
    pass.x = cuda::map_tiles(plan.x);
    pass.d_x = cuda::map_tiles(plan.d_x);
    pass.w = cuda::map_tiles(plan.w);
    pass.d_w = sums.parts_of(plan.d_w, int64_t{pass.k} * pass.n);
    pass.d_bias = sums.parts_of(d_bias, pass.n);
    run(context, dtype, pass);
    sums.add_up();
  }
}

}  // namespace fusegrad::matmul::tiled
