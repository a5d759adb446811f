// The small kernel before a call's passes. It prepares the tables and checks the values that the
// host cannot see. The passes leave that to it, because an assert is a call, and ptxas runs the
// wgmmas of a kernel that has any call one at a time. They take a sequence with bad offsets as
// empty.
#include <algorithm>

#include "core/cuda/sequences.h"
#include "ops/attention/plan.h"

namespace fusegrad::attention::gpu {
namespace {

constexpr int kThreads = 64;
constexpr int64_t kWordsPerThread = 8;

struct Arguments {
  Problem problem;
  TablePreparation tables;
  int64_t* words;
  int64_t word_count;
  int64_t blocks;
};

template <class Real>
FUSEGRAD_KERNEL(kThreads)
prepare_kernel(FUSEGRAD_CONSTANT Arguments arguments) {
  cuda::await_earlier_kernels();
  cuda::admit_next_kernel();
  const Problem& problem = arguments.problem;
  const auto share = [&](int64_t count, auto visit) {
    cuda::for_own_share(count, arguments.blocks, visit);
  };
  share(arguments.word_count, [&](int64_t index) { arguments.words[index] = 0; });
  const Buckets& buckets = arguments.tables.buckets;
  share(buckets.edge_count - 1, [&](int64_t index) {
    if (buckets.edges[index] > buckets.edges[index + 1])
      cuda::fail_assertion("time_edges must not fall");
  });
  share(arguments.tables.count(), [&](int64_t index) { arguments.tables.run<Real>(index); });
  const Sequences& all = problem.sequences;
  cuda::assert_offsets(all, arguments.blocks);
  share(problem.targets.data != nullptr ? all.count : 0, [&](int64_t index) {
    if (problem.targets[index] < 0 || problem.targets[index] > all.at(index).length) {
      cuda::fail_assertion("a sequence has more targets than items, or fewer than none");
    }
  });
}

}  // namespace

void prepare(const Context& context, const Problem& problem, const TablePreparation& tables,
             std::span<int64_t> words) {
  const bool has_lengths = problem.sequences.is_jagged() || problem.targets.data != nullptr;
  const int64_t threads = std::max({has_lengths ? problem.sequences.count + 1 : 0, tables.count(),
                                    ceil_div<int64_t>(std::ssize(words), kWordsPerThread)});
  const auto blocks = ceil_div<int64_t>(threads, kThreads);
  const cuda::Kernel kernel = problem.dtype == DType::kFloat64
                                  ? cuda::handle_of<&prepare_kernel<double>>()
                                  : cuda::handle_of<&prepare_kernel<float>>();
  cuda::launch(context, kernel, {blocks, kThreads},
               Arguments{problem, tables, words.data(), std::ssize(words), blocks});
}

}  // namespace fusegrad::attention::gpu
