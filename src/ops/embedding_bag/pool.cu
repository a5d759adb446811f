// Pooling on the GPU. A team of threads spans the width and takes one task. Each thread reads the
// ids for itself, from the L1 cache, so teams need no shuffles and are any size.
#include <algorithm>
#include <bit>

#include "core/alignment.h"
#include "core/cuda/reduce.h"
#include "core/cuda/run.h"
#include "core/long_divisor.h"
#include "ops/embedding/load_ids.h"
#include "ops/embedding_bag/passes.h"

namespace fusegrad::bags::gpu {
namespace {

constexpr int kThreads = 128;
// Rows that a thread has in flight.
constexpr int kBatch = 8;

// A thread's `kCount` adjacent columns of a row, which it moves `kAccess` at a time.
template <class T, int kColumns, int kAccess>
struct Columns {
  using Element = T;
  static constexpr int kCount = kColumns;
  static constexpr bool kAreInPairs = kAccess > 1;

  cuda::Run<T, kAccess> runs[kCount / kAccess];

  FUSEGRAD_DEVICE void load(const T* from) {
    FUSEGRAD_UNROLL
    for (int i = 0; i < kCount / kAccess; ++i) runs[i] = runs[i].load(from + i * kAccess);
  }

  FUSEGRAD_DEVICE Wide<T> operator[](int i) const { return runs[i / kAccess][i % kAccess]; }

  template <class Out>
  static FUSEGRAD_DEVICE void store(const Wide<T> (&values)[kCount], Out* to) {
    FUSEGRAD_UNROLL
    for (int i = 0; i < kCount; i += kAccess) {
      Wide<T> some[kAccess];
      for (int j = 0; j < kAccess; ++j) some[j] = values[i + j];
      cuda::Run<Out, kAccess>::rounded(some).store(to + i);
    }
  }

  static FUSEGRAD_DEVICE void store_pooled(const Pool& pass, const Wide<T> (&values)[kCount],
                                           int64_t at) {
    if (sizeof(T) == 2 && pass.pooled_dtype == pass.dtype)
      return store(values, static_cast<T*>(pass.pooled) + at);
    store(values, static_cast<Wide<T>*>(pass.pooled) + at);
  }
};

// Some of a task's rows, at this thread's columns.
template <class Row>
struct Batch {
  // Zeros unless they count.
  Row rows[kBatch]{};
  // Bit i tells whether row i does.
  uint32_t counted = 0;
  bool has_bad_id = false;

  FUSEGRAD_DEVICE Batch(const Pool& pass, const typename Row::Element* columns, int64_t first,
                        int left) {
    int64_t ids[kBatch];
    embedding::gpu::with_array(pass.ids, [&](const auto* data) {
      FUSEGRAD_UNROLL
      for (int i = 0; i < kBatch; ++i) ids[i] = i < left ? (data + first)[i] : pass.padding_idx;
    });
    FUSEGRAD_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      has_bad_id |= i < left && is_bad(pass.ids, ids[i]);
      if (!is_member(pass.ids, ids[i], pass.padding_idx)) continue;
      rows[i].load(cuda::advance(columns, ids[i] * pass.table.stride_bytes));
      counted |= 1U << i;
    }
  }

  [[nodiscard]] FUSEGRAD_DEVICE bool counts(int i) const { return (counted >> i & 1) != 0; }
};

template <class Row>
class Sums {
 public:
  using T = typename Row::Element;
  using Real = Wide<T>;
  static constexpr int kCount = Row::kCount;

  FUSEGRAD_DEVICE void take(const Pool& pass, const Task& /*task*/, const Batch<Row>& batch,
                            int64_t first, int /*place*/) {
    Real factors[kBatch];
    const auto load_from = [&](const auto* weights) {
      using Weight = cuda::Run<std::remove_cvref_t<decltype(*weights)>, 1>;
      FUSEGRAD_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        factors[i] = batch.counts(i) ? Weight::load(weights + first + i)[0] : 0;
      }
    };
    if (pass.weights.values == nullptr) {
      for (Real& factor : factors) factor = 1;
    } else if (sizeof(T) == 2 && pass.weights.dtype == pass.dtype) {
      load_from(static_cast<const T*>(pass.weights.values));
    } else {
      load_from(static_cast<const Real*>(pass.weights.values));
    }
    // A batch has sums of its own, so that equal terms do not round the same way all along a task.
    FUSEGRAD_UNROLL
    for (int j = 0; j < kCount; ++j) {
      Real sum = 0;
      FUSEGRAD_UNROLL
      for (int i = 0; i < kBatch; ++i) sum = std::fma(batch.rows[i][j], factors[i], sum);
      sums_[j] += sum;
    }
  }

  FUSEGRAD_DEVICE void finish(const Pool& pass, const Task& task, const Tally& tally,
                              int64_t column) {
    if (task.slot != kNone) {
      return Row::store(
          sums_, static_cast<Real*>(pass.slots.values) + task.slot * pass.slots.width + column);
    }
    if (pass.mode == BagMode::kMean) {
      const Real divisor = pass.divisor<Real>(task, tally);
      FUSEGRAD_UNROLL
      for (Real& sum : sums_) sum /= divisor;
    }
    Row::store_pooled(pass, sums_, task.bag * pass.width + column);
  }

 private:
  Real sums_[kCount]{};
};

template <class Row>
class Maxima {
 public:
  using T = typename Row::Element;
  using Real = Wide<T>;
  static constexpr int kCount = Row::kCount;

  FUSEGRAD_DEVICE Maxima() {
    for (Real& value : values_) value = kLowest<Real>;
  }

  FUSEGRAD_DEVICE void take(const Pool& /*pass*/, const Task& task, const Batch<Row>& batch,
                            int64_t /*first*/, int place) {
    FUSEGRAD_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (!batch.counts(i)) continue;
      first_ = lesser(first_, place + i);
      // As in PyTorch, a bag's first row stands until another is greater, even if it is NaN.
      const bool opens_bag = first_ == place + i && task.slot == kNone;
      FUSEGRAD_UNROLL
      for (int j = 0; j < kCount; ++j) {
        const bool wins = opens_bag || batch.rows[i][j] > values_[j];
        values_[j] = wins ? batch.rows[i][j] : values_[j];
        places_[j] = wins ? place + i : places_[j];
      }
    }
  }

  FUSEGRAD_DEVICE void finish(const Pool& pass, const Task& task, Tally& tally, int64_t column) {
    if (task.slot != kNone) {
      if (tally.count > 0) tally.first_position = task.span.begin + first_;
      FUSEGRAD_UNROLL
      for (int j = 0; j < kCount; ++j) {
        pass.record_maximum(task, tally, column + j, values_[j], task.span.begin + places_[j]);
      }
      return;
    }
    int64_t winners[kCount];
    FUSEGRAD_UNROLL
    for (int j = 0; j < kCount; ++j) {
      winners[j] = tally.count > 0
                       ? pass.ids[task.span.begin + places_[j]] * pass.width + column + j
                       : embedding::kGap;
      values_[j] = tally.count > 0 ? values_[j] : 0;
    }
    const int64_t at = task.bag * pass.width + column;
    Row::store_pooled(pass, values_, at);
    store_winners(winners, pass.winners + at);
  }

 private:
  static FUSEGRAD_DEVICE void store_winners(const int64_t (&winners)[kCount], int64_t* to) {
    struct alignas(16) Pair {
      int64_t each[2];
    };
    if constexpr (Row::kAreInPairs) {
      if (is_aligned(to)) {
        FUSEGRAD_UNROLL
        for (int j = 0; j < kCount; j += 2)
          *reinterpret_cast<Pair*>(to + j) = {{winners[j], winners[j + 1]}};
        return;
      }
    }
    FUSEGRAD_UNROLL
    for (int j = 0; j < kCount; ++j) to[j] = winners[j];
  }

  Real values_[kCount];
  // These count from the task's start.
  int places_[kCount]{};
  int first_ = std::numeric_limits<int>::max();
};

// The pieces come last. Most find that their bag is short, which fills the gaps that the last bags
// leave on the chip.
template <class Row, template <class> class Fold>
FUSEGRAD_KERNEL_FOR(kThreads, sizeof(typename Row::Element) == 4 ? 6 : 5)
pool_kernel(FUSEGRAD_CONSTANT Pool pass, FUSEGRAD_CONSTANT LongDivisor lanes) {
  using T = typename Row::Element;
  cuda::await_earlier_kernels();
  cuda::admit_next_kernel();
  const auto [team, lane] = lanes.split(int64_t{cuda::block_index()} * kThreads + cuda::thread_x());
  // The last lane may repeat some of its neighbour's columns, so that all have as many.
  const int64_t column = lesser(lane * Row::kCount, pass.width - Row::kCount);
  Task task;
  if (team < pass.bags.count) {
    task = {team, pass.bags.unchecked(team)};
    if (!pass.bags.allows(team, task.span)) {
      return cuda::fail_assertion("offsets do not start at 0, fall, or pass the last id");
    }
    if (pass.slots.is_long(task.span)) return;
  } else if (const int64_t slot = team - pass.bags.count; slot < pass.slots.count) {
    task = pass.piece(slot);
    if (column == 0) pass.slots.bags[slot] = task.bag;
  }
  if (task.bag == kNone) return;

  const T* columns = pass.table.at<T>(0) + column;
  const auto length = static_cast<int>(task.span.size());
  Fold<Row> fold;
  int count = 0;
  bool has_bad_id = false;
  FUSEGRAD_NO_UNROLL
  for (int place = 0; place < length; place += kBatch) {
    const Batch<Row> batch(pass, columns, task.span.begin + place, length - place);
    fold.take(pass, task, batch, task.span.begin + place, place);
    count += cuda::count_bits(batch.counted);
    has_bad_id |= batch.has_bad_id;
  }
  Tally tally{count};
  fold.finish(pass, task, tally, column);
  if (column == 0) pass.record<Wide<T>>(task, tally);
  if (has_bad_id) embedding::gpu::report_bad_id();
}

constexpr int kMergeThreads = 256;

template <class Part>
FUSEGRAD_DEVICE Part merged(const Pool& pass, Span slots, int step, int64_t column) {
  // A maximum's slots take three times the registers.
  constexpr int kInFlight = sizeof(Part) > 64 ? 2 : 4;
  Part all;
  for (int64_t first = slots.begin; first < slots.end; first += kInFlight * step) {
    Part parts[kInFlight];
    FUSEGRAD_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      parts[i] = {pass, lesser(first + i * step, slots.end - 1), column};
    }
    FUSEGRAD_UNROLL
    for (int i = 1; i < kInFlight; ++i) {
      if (first + i * step < slots.end) parts[0].take(parts[i]);
    }
    all.take(parts[0]);
  }
  return all;
}

// Along x a block takes columns, and along y adjacent slots. A bag that has no more slots than the
// block is merged where it starts. A longer one takes the whole block, and is that of its last
// slot.
template <class Part>
FUSEGRAD_KERNEL_FOR(kMergeThreads, 2)
merge_kernel(FUSEGRAD_CONSTANT Pool pass, uint32_t strips) {
  cuda::await_earlier_kernels();
  cuda::admit_next_kernel();
  const int height = cuda::threads_y();
  const int64_t first_slot = int64_t{cuda::block_index() / strips} * height;
  const int64_t column =
      (int64_t{cuda::block_index() % strips} * cuda::threads_x() + cuda::thread_x()) *
      kMergedColumns;
  const auto bag_of = [&](int64_t slot) {
    return slot < pass.slots.count ? pass.slots.bags[slot] : kNone;
  };
  const int64_t slot = first_slot + cuda::thread_y();
  const int64_t own_bag = bag_of(slot);
  const int64_t last_bag = bag_of(first_slot + height - 1);
  if (own_bag != kNone && column < pass.width) {
    const Span slots = pass.slots.within(pass.bags.at(own_bag));
    if (slots.begin == slot && slots.size() <= height) {
      merged<Part>(pass, slots, 1, column).finish(pass, own_bag, column);
    }
  }
  if (last_bag == kNone) return;
  const Span slots = pass.slots.within(pass.bags.at(last_bag));
  if (slots.begin < first_slot || slots.size() <= height) return;
  const int64_t end = column < pass.width ? slots.end : 0;
  Part part = merged<Part>(pass, {slots.begin + cuda::thread_y(), end}, height, column);
  cuda::reduce_down(part, [](Part& mine, const Part& other) { mine.take(other); });
  if (cuda::thread_y() == 0 && column < pass.width) part.finish(pass, last_bag, column);
}

void merge(const Context& context, const Pool& pass) {
  // Narrow blocks share a huge bag among many threads.
  const auto lanes = static_cast<int>(
      std::min<uint64_t>(std::bit_ceil<uint64_t>(pass.slots.width / kMergedColumns), 4));
  const int height = kMergeThreads / lanes;
  const auto strips = static_cast<uint32_t>(ceil_div<int64_t>(pass.width, lanes * kMergedColumns));
  with_merged_type(pass, [&](auto part) {
    cuda::launch(context, cuda::handle_of<&merge_kernel<decltype(part)>>(),
                 {ceil_div<int64_t>(pass.slots.count, height) * strips, lanes, height,
                  kMergeThreads * int{sizeof(part)}},
                 pass, strips);
  });
}

template <class Row>
void pool(const Context& context, const Pool& pass) {
  const cuda::Kernel kernel = pass.mode == BagMode::kMax
                                  ? cuda::handle_of<&pool_kernel<Row, Maxima>>()
                                  : cuda::handle_of<&pool_kernel<Row, Sums>>();
  const auto lanes = ceil_div<int64_t>(pass.width, Row::kCount);
  const auto blocks = ceil_div<int64_t>((pass.bags.count + pass.slots.count) * lanes, kThreads);
  cuda::launch(context, kernel, {blocks, kThreads}, pass, LongDivisor(lanes, blocks * kThreads));
}

}  // namespace

void run(const Context& context, const Pool& pass) {
  cuda::with_run_type(pass.dtype, pass.access, [&](auto zero, auto access) {
    using T = decltype(zero);
    constexpr int kAccess = decltype(access)::value;
    // Short accesses come several to a thread, which would otherwise do little but read ids.
    constexpr int kCount = std::max(kAccess, sizeof(T) == 8 ? 2 : 4);
    if (pass.width < kCount) return pool<Columns<T, 1, 1>>(context, pass);
    pool<Columns<T, kCount, kAccess>>(context, pass);
  });
  if (pass.slots.count > 0) merge(context, pass);
}

}  // namespace fusegrad::bags::gpu
