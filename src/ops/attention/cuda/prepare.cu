// The small kernel before a call's passes. It prepares the tables and checks the values that the
// host cannot see. The passes leave that to it, because an assert is a call, and ptxas runs the
// wgmmas of a kernel that has any call one at a time. They take a sequence with bad offsets as
// empty.
#include "core/cuda/sequences.h"
#include "ops/attention/plan.h"

namespace fusegrad::attention::gpu {
namespace {

constexpr int kThreads = 128;

// Each gets blocks of its own, so that their waits for memory overlap.
enum Job : uint8_t { kCells, kPositions, kTimes, kOffsets, kTargets, kEdges, kWords, kJobs };

struct Arguments {
  Problem problem;
  TablePreparation tables;
  int64_t* words;
  // Of each job's indices.
  int64_t counts[kJobs];
};

FUSEGRAD_INLINE int64_t blocks_for(const Arguments& arguments, int job) {
  return ceil_div<int64_t>(arguments.counts[job], kThreads);
}

template <class Real>
FUSEGRAD_DEVICE void run(const Arguments& arguments, int job, int64_t index) {
  const Problem& problem = arguments.problem;
  const Sequences& all = problem.sequences;
  const Buckets& buckets = arguments.tables.buckets;
  switch (job) {
    case kCells: {
      // The search would wait for them one after another.
      const int edge = 4 * (cuda::thread_x() % kWarpSize);
      if (edge < buckets.edge_count) cuda::prefetch_to_l2(buckets.edges + edge);
      return arguments.tables.make_cell(static_cast<int>(index));
    }
    case kPositions:
    case kTimes:
      return (job == kTimes ? arguments.tables.time : arguments.tables.position).run<Real>(index);
    case kOffsets: return cuda::assert_offset(all, index);
    case kTargets:
      if (problem.targets[index] < 0 || problem.targets[index] > all.at(index).length) {
        cuda::fail_assertion("a sequence has more targets than items, or fewer than none");
      }
      return;
    case kEdges:
      if (buckets.edges[index] > buckets.edges[index + 1])
        cuda::fail_assertion("time_edges must not fall");
      return;
    default: arguments.words[index] = 0;
  }
}

template <class Real>
FUSEGRAD_KERNEL(kThreads)
prepare_kernel(FUSEGRAD_CONSTANT Arguments arguments) {
  cuda::await_earlier_kernels();
  cuda::admit_next_kernel();
  int job = 0;
  int64_t block = cuda::block_index();
  FUSEGRAD_NO_UNROLL
  for (; block >= blocks_for(arguments, job); ++job) block -= blocks_for(arguments, job);
  const int64_t index = block * kThreads + cuda::thread_x();
  if (index < arguments.counts[job]) run<Real>(arguments, job, index);
}

}  // namespace

void prepare(const Context& context, const Problem& problem, const TablePreparation& tables,
             std::span<int64_t> words) {
  const Sequences& all = problem.sequences;
  Arguments arguments{problem, tables, words.data(), {}};
  arguments.counts[kCells] = tables.cell_count();
  arguments.counts[kPositions] = tables.position.count;
  arguments.counts[kTimes] = tables.time.count;
  arguments.counts[kOffsets] = all.is_jagged() ? all.count + 1 : 0;
  arguments.counts[kTargets] = problem.targets.data != nullptr ? all.count : 0;
  arguments.counts[kEdges] = greater(tables.buckets.edge_count - 1, 0);
  arguments.counts[kWords] = std::ssize(words);
  int64_t blocks = 0;
  for (int job = 0; job < kJobs; ++job) blocks += blocks_for(arguments, job);
  const cuda::Kernel kernel = problem.dtype == DType::kFloat64
                                  ? cuda::handle_of<&prepare_kernel<double>>()
                                  : cuda::handle_of<&prepare_kernel<float>>();
  cuda::launch(context, kernel, {blocks, kThreads}, arguments);
}

}  // namespace fusegrad::attention::gpu
