#include "core/cuda/reduce.h"
#include "ops/embedding/load_ids.h"
#include "ops/sampled_softmax/softmax.h"

namespace fusegrad::sampled_softmax::gpu {
namespace {

constexpr int kThreads = 256;

struct Team {
  int lane;
  int lanes;

  template <class Real>
  FUSEGRAD_DEVICE Real max(Real value) const {
    return cuda::reduce_across(value, [](Real a, Real b) { return greater(a, b); });
  }

  FUSEGRAD_DEVICE double sum(double value) const { return cuda::sum_across(value); }
};

FUSEGRAD_DEVICE int64_t own_query() {
  return int64_t{cuda::block_index()} * cuda::threads_y() + cuda::thread_y();
}

template <class Real>
FUSEGRAD_KERNEL(kThreads)
list_kernel(FUSEGRAD_CONSTANT ListCandidates pass) {
  cuda::await_earlier_kernels();
  cuda::admit_next_kernel();
  if (!pass.take<Real>(own_query(), Team{cuda::thread_x(), cuda::threads_x()})) {
    embedding::gpu::report_bad_id();
  }
}

template <class Real>
FUSEGRAD_KERNEL(kThreads)
softmax_kernel(FUSEGRAD_CONSTANT Softmax pass) {
  cuda::await_earlier_kernels();
  cuda::admit_next_kernel();
  pass.take<Real>(own_query(), Team{cuda::thread_x(), cuda::threads_x()});
}

}  // namespace

void run(const Context& context, DType dtype, const ListCandidates& pass) {
  const cuda::Kernel kernel = dtype == DType::kFloat64 ? cuda::handle_of<&list_kernel<double>>()
                                                       : cuda::handle_of<&list_kernel<float>>();
  cuda::launch(context, kernel,
               cuda::launch_of_teams(pass.positives.count, pass.group / 2, kThreads), pass);
}

void run(const Context& context, DType dtype, const Softmax& pass) {
  const cuda::Kernel kernel = dtype == DType::kFloat64 ? cuda::handle_of<&softmax_kernel<double>>()
                                                       : cuda::handle_of<&softmax_kernel<float>>();
  cuda::launch(context, kernel, cuda::launch_of_teams(pass.queries, pass.group / 4, kThreads),
               pass);
}

}  // namespace fusegrad::sampled_softmax::gpu
