// The segmented sum on the GPU. A team of threads spans the width and walks one chunk.
//
// The block first works out, once for all lanes, each term's row and factor and each sum's
// destination. Teams need no shuffles, so they are any size and may straddle warps and blocks.
#include "core/cuda/run.h"
#include "ops/embedding/load_ids.h"
#include "ops/embedding/passes.h"
#include "ops/embedding/plan.h"

namespace fusegrad::embedding::gpu {
namespace {

// Rows that a thread has in flight.
constexpr int kBatch = 8;

template <class Real>
struct alignas(2 * sizeof(Real)) Step {
  Real factor;
  Ending ending;
};

// The shape of a block's lists in shared memory.
struct Lists {
  int64_t lanes;
  int teams;
  // A chunk, in whole batches.
  int length;

  // Two more put the lists of a warp's teams in different banks.
  [[nodiscard]] FUSEGRAD_INLINE int stride() const { return length + 2; }
  [[nodiscard]] FUSEGRAD_INLINE int places() const { return teams * stride(); }
};

// Has the alignment that lets the compiler read two values at once.
template <class T>
struct alignas(16) Batch {
  T values[kBatch];
};

template <class Real>
struct Listed {
  const void** rows;
  void** destinations;
  Step<Real>* steps;
  // Only if the results are divided by counts.
  double* inverse_counts;

  FUSEGRAD_DEVICE explicit Listed(const Lists& lists)
      : rows(reinterpret_cast<const void**>(cuda::shared_memory())),
        destinations(const_cast<void**>(rows + lists.places())),
        steps(reinterpret_cast<Step<Real>*>(destinations + lists.places())),
        inverse_counts(reinterpret_cast<double*>(steps + lists.places())) {}

  // Returns whether the term has a key.
  FUSEGRAD_DEVICE bool list(const SumRuns& pass, int64_t chunk_index, int offset, int place) const {
    const Chunk<Real> chunk(pass, chunk_index);
    const int64_t index = chunk.begin + offset;
    const int64_t key = index < chunk.end ? pass.terms.key(index) : kNoKey;
    Term<Real> term;
    Destination destination;
    if (key != kNoKey) {
      term = chunk.term(index);
      destination = chunk.destination(index, key, pass.terms.key(index + 1));
      const bool is_unread = pass.terms.kind == Terms::Kind::kBags && term.row == nullptr;
      if (is_unread && !pass.terms.ids.is_gap(pass.terms.ids[index])) report_bad_id();
    }
    rows[place] = term.row;
    destinations[place] = destination.row;
    steps[place] = {term.factor, destination.ending};
    if (pass.results.divides_by_count && destination.ending == Ending::kInResult) {
      inverse_counts[place] = chunk.inverse_count(key);
    }
    if (offset == 0 && index < chunk.end) chunk.label_slots();
    return key != kNoKey;
  }
};

template <class Out, int kAccess>
FUSEGRAD_DEVICE void store_sums(void* row, int64_t column, const Wide<Out> (&sums)[kAccess]) {
  cuda::Run<Out, kAccess>::rounded(sums).store(
      cuda::advance(static_cast<Out*>(row), column * int64_t{sizeof(Out)}));
}

// Slots of floats may be on their way to a table of any dtype but float64.
template <class T, int kAccess>
FUSEGRAD_DEVICE void store_as(DType dtype, void* row, int64_t column,
                              const Wide<T> (&sums)[kAccess]) {
  if constexpr (std::is_same_v<T, float> || std::is_same_v<T, Float16>) {
    if (dtype == DType::kFloat16) return store_sums<Float16>(row, column, sums);
  }
  if constexpr (std::is_same_v<T, float> || std::is_same_v<T, BFloat16>) {
    if (dtype == DType::kBFloat16) return store_sums<BFloat16>(row, column, sums);
  }
  store_sums<Wide<T>>(row, column, sums);
}

template <class T, int kAccess>
FUSEGRAD_KERNEL_FOR(kRunThreads, sizeof(T) == 4 ? 8 : 6)
runs_kernel(FUSEGRAD_CONSTANT SumRuns pass, FUSEGRAD_CONSTANT Lists lists) {
  using Real = Wide<T>;
  using Run = cuda::Run<T, kAccess>;
  cuda::await_earlier_kernels();
  cuda::admit_next_kernel();
  const int64_t first_thread = int64_t{cuda::block_index()} * kRunThreads;
  const int64_t first_chunk = first_thread / lists.lanes;
  const int64_t skipped_lanes = first_thread - first_chunk * lists.lanes;
  const auto teams = static_cast<int>((skipped_lanes + kRunThreads - 1) / lists.lanes) + 1;
  const Listed<Real> listed(lists);
  bool has_terms = false;
  for (int i = cuda::thread_x(); i < teams * lists.length; i += kRunThreads) {
    const int team = i / lists.length;
    const int offset = i - team * lists.length;
    has_terms |= listed.list(pass, first_chunk + team, offset, team * lists.stride() + offset);
  }
  if (!cuda::any_in_block(has_terms)) return;

  const auto team = static_cast<int>((skipped_lanes + cuda::thread_x()) / lists.lanes);
  const int64_t column = (skipped_lanes + cuda::thread_x() - team * lists.lanes) * kAccess;
  const int end = team * lists.stride() + lists.length;
  // A batch has sums of its own, so that equal terms do not round the same way all along a chunk.
  Real earlier[kAccess]{};
  for (int first = end - lists.length; first < end; first += kBatch) {
    const auto rows = *reinterpret_cast<const Batch<const T*>*>(listed.rows + first);
    Run runs[kBatch]{};
    FUSEGRAD_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (rows.values[i] == nullptr) continue;
      runs[i] = Run::load(cuda::advance(rows.values[i], column * int64_t{sizeof(T)}));
    }
    Real sums[kAccess]{};
    FUSEGRAD_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const Step<Real> step = listed.steps[first + i];
      for (int j = 0; j < kAccess; ++j) sums[j] = std::fma(runs[i][j], step.factor, sums[j]);
      if (step.ending == Ending::kNone) continue;
      for (int j = 0; j < kAccess; ++j) sums[j] += earlier[j];
      const bool is_result = step.ending == Ending::kInResult;
      if (step.ending == Ending::kAddedToResult) {
        const auto* result = static_cast<const Real*>(listed.destinations[first + i]);
        const auto held = cuda::Run<Real, kAccess>::load(result + column);
        for (int j = 0; j < kAccess; ++j) sums[j] += held[j];
      }
      if (is_result && pass.results.divides_by_count) {
        for (Real& sum : sums) sum = static_cast<Real>(sum * listed.inverse_counts[first + i]);
      }
      store_as<T>(is_result ? pass.results.dtype : DType::kFloat32, listed.destinations[first + i],
                  column, sums);
      for (int j = 0; j < kAccess; ++j) sums[j] = earlier[j] = 0;
    }
    for (int j = 0; j < kAccess; ++j) earlier[j] += sums[j];
  }
}

}  // namespace

void run(const Context& context, DType dtype, const SumRuns& pass) {
  const int64_t lanes = pass.width / pass.access;
  const int64_t teams = kRunThreads % lanes == 0   ? kRunThreads / lanes
                        : lanes % kRunThreads == 0 ? 1
                                                   : kRunThreads / lanes + 2;
  const Lists lists{lanes, static_cast<int>(teams), round_up(pass.chunk, kBatch)};
  const int place_bytes =
      16 + (dtype == DType::kFloat64 ? 16 : 8) + (pass.results.divides_by_count ? 8 : 0);
  const cuda::Kernel kernel = cuda::with_run_type(dtype, pass.access, [](auto zero, auto access) {
    return cuda::handle_of<&runs_kernel<decltype(zero), decltype(access)::value>>();
  });
  cuda::launch(context, kernel,
               {ceil_div<int64_t>(pass.chunks() * lanes, kRunThreads), kRunThreads, 1,
                lists.places() * place_bytes},
               pass, lists);
}

}  // namespace fusegrad::embedding::gpu
