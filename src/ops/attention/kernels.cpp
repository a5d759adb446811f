// The CPU's sweep. The own rows are transposed once, so that all four products are one loop: a
// number of the walked tile times a vector of own rows. So no head size needs padding.
#include <utility>

#include "core/simd.h"
#include "ops/attention/cpu.h"

namespace fusegrad::attention::cpu {
namespace FUSEGRAD_ISA_NAMESPACE {

// A number for each own row.
template <class Real>
struct alignas(64) Line {
  Real of[kOwnRows];

  [[nodiscard]] FUSEGRAD_INLINE Pack<Real> load(int lane) const {
    return Stored<Real>::load(of + lane, Pack<Real>::kLanes).widen();
  }

  FUSEGRAD_INLINE void store(int lane, Pack<Real> value) {
    Stored<Real>::narrow(value).store(of + lane, Pack<Real>::kLanes);
  }
};

// out[m] (+)= the sum over k of numbers[m * m_stride + k * k_stride] * lines[k]
template <class Real>
struct Product {
  const Real* numbers;
  int m_stride;
  int k_stride;
  int terms;
  const Line<Real>* lines;
  Line<Real>* out;
  bool adds;

  // Twelve sums, two factors and a number fill the sixteen registers of AVX2.
  static constexpr int kRowsAtOnce = 6;
  static constexpr int kLanes = Pack<Real>::kLanes;

  void run(int rows, int own_rows) const {
    for (int lane = 0; lane < own_rows; lane += 2 * kLanes) {
      int m = 0;
      for (; m + kRowsAtOnce <= rows; m += kRowsAtOnce) run_block<kRowsAtOnce>(m, lane);
      if (m + 4 <= rows) m = run_block<4>(m, lane);
      if (m + 2 <= rows) m = run_block<2>(m, lane);
      if (m < rows) run_block<1>(m, lane);
    }
  }

 private:
  // A tile's terms are summed apart, which keeps a long sum's error small. Returns the next row.
  template <int kRows>
  FUSEGRAD_INLINE int run_block(int m, int lane) const {
    Pack<Real> low[kRows];
    Pack<Real> high[kRows];
    const Real* column = numbers + m * m_stride;
    for (int k = 0; k < terms; ++k, column += k_stride) {
      const Pack<Real> first = lines[k].load(lane);
      const Pack<Real> second = lines[k].load(lane + kLanes);
#pragma GCC unroll 6
      for (int i = 0; i < kRows; ++i) {
        const Pack<Real> number = column[i * m_stride];
        low[i] = fma(number, first, low[i]);
        high[i] = fma(number, second, high[i]);
      }
    }
#pragma GCC unroll 6
    for (int i = 0; i < kRows; ++i) {
      Line<Real>& line = out[m + i];
      line.store(lane, adds ? line.load(lane) + low[i] : low[i]);
      line.store(lane + kLanes, adds ? line.load(lane + kLanes) + high[i] : high[i]);
    }
    return m + kRows;
  }
};

template <class Visit>
FUSEGRAD_INLINE void for_each_bit(uint32_t bits, Visit visit) {
  for (; bits != 0; bits &= bits - 1) visit(__builtin_ctz(bits));
}

// The pairs of a task's own rows with one tile of walked rows: which are seen, and their bias.
template <class Real>
class Pairs {
 public:
  Pairs(const Problem& problem, bool owns_keys, const Task& task)
      : problem_(problem), task_(task), owns_keys_(owns_keys) {}

  // Returns whether any is seen.
  bool move_to(const Mask& mask, int first, int count) {
    first_ = first;
    count_ = count;
    uint32_t any = 0;
    for (int w = 0; w < count; ++w) {
      seen_[w] =
          static_cast<uint32_t>(mask.of_any(!owns_keys_, first + w, 1).bits_from(task_.first));
      if (problem_.has_pair_inputs()) {
        for_each_in_row(w, [&](int own, int i, int j) {
          if (problem_.dense_mask_hides(task_.sequence, i, j)) seen_[w] &= ~(1U << own);
          buckets_[w][own] = problem_.bias.bucket(task_.sequence, i, j);
        });
      }
      any |= seen_[w];
    }
    return any != 0;
  }

  [[nodiscard]] uint32_t seen(int w) const { return seen_[w]; }

  void write_bias(int head, Line<Real>* lines) const {
    const Bias bias = problem_.bias;
    for (int w = 0; w < count_; ++w) {
      lines[w] = {};
      for_each_in_row(w, [&](int own, int i, int j) {
        lines[w].of[own] = bias.at<Real>(task_.sequence, head, i, j, buckets_[w][own]);
      });
    }
  }

  void add_to_bias_gradients(int head, const Line<Real>* lines) const {
    const BiasPass& pass = *task_.bias_pass;
    const auto add_to = [&](const Copies& copies, auto place_of) {
      if (copies.data == nullptr) return;
      double* sums = copies.of(pass.division, task_.share);
      for (int w = 0; w < count_; ++w) {
        for_each_in_row(w, [&](int own, int i, int j) {
          sums[place_of(buckets_[w][own], i, j)] += problem_.scale * lines[w].of[own];
        });
      }
    };
    const auto of_dense = [&](int /*bucket*/, int i, int j) {
      return pass.dense_strides.at(task_.sequence.index, head, i, j);
    };
    add_to(pass.dense, of_dense);
    add_to(pass.position, [&](int /*bucket*/, int i, int j) {
      return pass.position.entry(j - i + problem_.bias.middle, head);
    });
    add_to(pass.time,
           [&](int bucket, int /*i*/, int /*j*/) { return pass.time.entry(bucket, head); });
    for (int w = 0; pass.dense_result != nullptr && w < count_; ++w) {
      for_each_in_row(w, [&](int own, int i, int j) {
        store_as(problem_.bias.dense_dtype, pass.dense_result, of_dense(0, i, j),
                 problem_.scale * lines[w].of[own]);
      });
    }
  }

 private:
  // Calls `visit(own row, query, key)` for each pair that is seen.
  template <class Visit>
  FUSEGRAD_INLINE void for_each_in_row(int w, Visit visit) const {
    const int own_first = task_.first;
    const int walked = first_ + w;
    for_each_bit(seen_[w], [&](int own) {
      visit(own, owns_keys_ ? walked : own_first + own, owns_keys_ ? own_first + own : walked);
    });
  }

  const Problem& problem_;
  const Task& task_;
  bool owns_keys_;
  int first_ = 0;
  int count_ = 0;
  uint32_t seen_[kWalkedRows]{};
  int32_t buckets_[kWalkedRows][kOwnRows];
};

template <class Real>
struct Square {
  static constexpr int kLanes = Pack<Real>::kLanes;

  Pack<Real> rows[kLanes];

  // Exchanges the two off-diagonal blocks of each size.
  template <int kSize = kLanes / 2>
  FUSEGRAD_INLINE void transpose() {
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      if ((i & kSize) != 0) continue;
      const Pack<Real> upper = rows[i];
      rows[i] = interleave<kSize, 0>(upper, rows[i + kSize], std::make_index_sequence<kLanes>());
      rows[i + kSize] =
          interleave<kSize, kSize>(upper, rows[i + kSize], std::make_index_sequence<kLanes>());
    }
    if constexpr (kSize > 1) transpose<kSize / 2>();
  }

 private:
  template <int kSize, int kFirst, size_t... kLane>
  static FUSEGRAD_INLINE Pack<Real> interleave(Pack<Real> a, Pack<Real> b,
                                               std::index_sequence<kLane...> /*lanes*/) {
    return Vector<Real>{((kLane & kSize) == 0 ? a : b).lanes[(kLane & ~size_t{kSize}) + kFirst]...};
  }
};

// Moves rows of the problem's dtype to and from scratch memory.
template <class T>
struct Transfers {
  using Real = Wide<T>;
  using Block = Square<Real>;
  static constexpr int kBlock = Block::kLanes;

  // A head's vectors lie too far apart for the CPU to see them coming, and it would wait for each.
  static void prefetch(const Rows rows, const Task& task, int heads, int first, int count) {
    for (int row = first; rows.data != nullptr && row < first + count; ++row) {
      for (int head = 0; head < heads; ++head) {
        const T* vector = rows.at<T>(task.sequence, row, head);
        for (int d = 0; d < rows.width; d += 64 / sizeof(T)) __builtin_prefetch(vector + d, 0, 2);
        // Or GCC finds that the function does nothing, and drops it.
        asm volatile("");
      }
    }
  }

  static void transpose(const Rows rows, const Task& task, int head, int count, Line<Real>* to) {
    for (int own = 0; rows.width > 0 && own < count; own += kBlock) {
      const T* from = rows.at<T>(task.sequence, task.first + own, head);
      for_each_vector<kBlock>(0, rows.width, [&](int64_t d, int columns) {
        Block block;
        for (int i = 0; i < kBlock && own + i < count; ++i) {
          block.rows[i] = Stored<T>::load(from + i * rows.row_stride + d, columns).widen();
        }
        block.transpose();
        for (int i = 0; i < columns; ++i) to[d + i].store(own, block.rows[i]);
      });
    }
    // The products take two vectors at a time.
    const int end = round_up(count, kBlock);
    for (int d = 0; end % (2 * kBlock) != 0 && d < rows.width; ++d) to[d].store(end, {});
  }

  static void gather(const Rows rows, const Task& task, int head, int first, int count, Real* to) {
    for (int w = 0; rows.width > 0 && w < count; ++w, to += rows.width) {
      const T* from = rows.at<T>(task.sequence, first + w, head);
      for_each_vector<kBlock>(0, rows.width, [&](int64_t d, int lanes) {
        Stored<Real>::narrow(Stored<T>::load(from + d, lanes).widen()).store(to + d, lanes);
      });
    }
  }

  static void deliver(const Line<Real>* from, Real factor, const Task& task, int head, int count,
                      const Rows rows) {
    for (int own = 0; rows.data != nullptr && own < count; own += kBlock) {
      T* to = rows.at<T>(task.sequence, task.first + own, head);
      for_each_vector<kBlock>(0, rows.width, [&](int64_t d, int columns) {
        Block block;
        for (int i = 0; i < columns; ++i) block.rows[i] = from[d + i].load(own) * factor;
        block.transpose();
        for (int i = 0; i < kBlock && own + i < count; ++i) {
          Stored<T>::narrow(block.rows[i]).store(to + i * rows.row_stride + d, columns);
        }
      });
    }
  }
};

template <class Real>
class Walk {
 public:
  Walk(const Problem& problem, const Sweep& sweep, const Task& task, void* scratch)
      : problem_(problem),
        sweep_(sweep),
        task_(task),
        own_rows_(lesser(kOwnRows, task.sequence.length - task.first)),
        scoring_width_(sweep.walked.scoring.width),
        values_width_(sweep.walked.values.width),
        differentiates_(sweep.sums_scoring() || task.bias_pass != nullptr),
        scratch_(static_cast<Line<Real>*>(scratch)),
        pairs_(problem, sweep.owns_keys, task) {}

  void run() {
    prefetch({sweep_.own.scoring, differentiates_ ? sweep_.own.values : Rows{}}, task_.first,
             own_rows_);
    for (int head = 0; head < problem_.heads; ++head) start(head);
    const Mask mask = problem_.mask_of(task_.sequence);
    const Reach reach = mask.of_any(sweep_.owns_keys, task_.first, kOwnRows);
    for (int first = reach.next_tile(0, 1); first != Reach::kNoTile;) {
      int count = lesser(kWalkedRows, task_.sequence.length - first);
      while (reach.next_tile(first + count - 1, 1) != first + count - 1) --count;
      prefetch(sweep_.walked, first, count);
      const bool is_seen = pairs_.move_to(mask, first, count);
      for (int head = 0; is_seen && head < problem_.heads; ++head) step(head, first, count);
      first = reach.next_tile(first + count, 1);
    }
    prefetch(sweep_.sums, task_.first, own_rows_);
    for (int head = 0; head < problem_.heads; ++head) finish(head);
  }

 private:
  using Value = Pack<Real>;

  // One head's transposed rows, and their sums.
  struct Own {
    Line<Real>* scoring;
    Line<Real>* values;
    Line<Real>* scoring_sums;
    Line<Real>* value_sums;
  };

  [[nodiscard]] Own own(int head) const {
    const int widths = scoring_width_ + values_width_;
    Line<Real>* first = scratch_ + 2 * int64_t{head} * widths;
    return {first, first + scoring_width_, first + widths, first + widths + scoring_width_};
  }

  template <class Visit>
  void with_transfers(Visit visit) const {
    with_float_type(problem_.dtype, [&](auto zero) {
      using T = decltype(zero);
      if constexpr (std::is_same_v<Wide<T>, Real>) visit(Transfers<T>{});
    });
  }

  void prefetch(const Side& side, int first, int count) const {
    with_transfers([&](auto move) {
      move.prefetch(side.scoring, task_, problem_.heads, first, count);
      move.prefetch(side.values, task_, problem_.heads, first, count);
    });
  }

  void start(int head) {
    const Own lines = own(head);
    with_transfers([&](auto move) {
      move.transpose(sweep_.own.scoring, task_, head, own_rows_, lines.scoring);
      if (differentiates_) move.transpose(sweep_.own.values, task_, head, own_rows_, lines.values);
    });
    for (int d = 0; d < scoring_width_ + values_width_; ++d) lines.scoring_sums[d] = {};
  }

  void step(int head, int first, int count) {
    const Own lines = own(head);
    auto* scoring = reinterpret_cast<Real*>(own(problem_.heads).scoring);
    Real* values = scoring + kWalkedRows * scoring_width_;
    with_transfers([&](auto move) {
      move.gather(sweep_.walked.scoring, task_, head, first, count, scoring);
      move.gather(sweep_.walked.values, task_, head, first, count, values);
    });
    const auto dots = [&](const Real* rows, int width, const Line<Real>* with, Line<Real>* out) {
      Product<Real>{rows, width, 1, width, with, out, false}.run(count, own_rows_);
    };
    const auto mix = [&](const Real* rows, int width, const Line<Real>* by, Line<Real>* sums) {
      Product<Real>{rows, 1, width, count, by, sums, true}.run(width, own_rows_);
    };
    dots(scoring, scoring_width_, lines.scoring, scores_);
    if (differentiates_) dots(values, values_width_, lines.values, gradients_);
    if (problem_.bias.exists() && (head == 0 || problem_.bias.varies_by_head())) {
      pairs_.write_bias(head, bias_);
    }
    activate(count);
    if (sweep_.sums_values()) mix(values, values_width_, scores_, lines.value_sums);
    if (sweep_.sums_scoring()) mix(scoring, scoring_width_, gradients_, lines.scoring_sums);
    if (task_.bias_pass != nullptr) sum_for_bias(head, count);
  }

  // The lanes that the products compute.
  [[nodiscard]] int lanes() const { return round_up(own_rows_, 2 * Value::kLanes); }

  void activate(int count) {
    const Value alpha = static_cast<Real>(problem_.alpha);
    const Value one = Real{1};
    const bool has_bias = problem_.bias.exists();
    const bool differentiates = differentiates_;
    const int end = lanes();
    for (int w = 0; w < count; ++w) {
      const uint32_t seen = pairs_.seen(w);
      for (int lane = 0; lane < end; lane += Value::kLanes) {
        const Value x = fma(alpha, scores_[w].load(lane), has_bias ? bias_[w].load(lane) : Value());
        const Value sigmoid = one / (one + exp(Value() - x));
        const Value silu = x * sigmoid;
        scores_[w].store(lane, silu.where(seen >> lane));
        if (!differentiates) continue;
        const Value slope = fma(silu, one - sigmoid, sigmoid);
        gradients_[w].store(lane, (gradients_[w].load(lane) * slope).where(seen >> lane));
      }
    }
  }

  // Heads that share their biases are summed first, so that each pair is looked up once.
  void sum_for_bias(int head, int count) {
    if (task_.bias_pass->is_per_head()) return pairs_.add_to_bias_gradients(head, gradients_);
    for (int w = 0; w < count; ++w) {
      for (int lane = 0; lane < lanes(); lane += Value::kLanes) {
        const Value before = head > 0 ? over_heads_[w].load(lane) : Value();
        over_heads_[w].store(lane, before + gradients_[w].load(lane));
      }
    }
    if (head + 1 == problem_.heads) pairs_.add_to_bias_gradients(0, over_heads_);
  }

  void finish(int head) const {
    const Own lines = own(head);
    const auto scale = static_cast<Real>(problem_.scale);
    const auto both = static_cast<Real>(problem_.scale * problem_.alpha);
    with_transfers([&](auto move) {
      move.deliver(lines.value_sums, scale, task_, head, own_rows_, sweep_.sums.values);
      move.deliver(lines.scoring_sums, both, task_, head, own_rows_, sweep_.sums.scoring);
    });
  }

  Line<Real> scores_[kWalkedRows];
  Line<Real> gradients_[kWalkedRows];
  Line<Real> bias_[kWalkedRows];
  Line<Real> over_heads_[kWalkedRows];
  const Problem& problem_;
  const Sweep& sweep_;
  const Task& task_;
  int own_rows_;
  int scoring_width_;
  int values_width_;
  bool differentiates_;
  Line<Real>* scratch_;
  Pairs<Real> pairs_;
};

}  // namespace FUSEGRAD_ISA_NAMESPACE

template <Isa kIsa>
void run_task(const Problem& problem, const Sweep& sweep, const Task& task, void* scratch) {
  using FUSEGRAD_ISA_NAMESPACE::Walk;
  if (problem.dtype == DType::kFloat64) return Walk<double>(problem, sweep, task, scratch).run();
  Walk<float>(problem, sweep, task, scratch).run();
}

template void run_task<kIsa>(const Problem&, const Sweep&, const Task&, void*);

}  // namespace fusegrad::attention::cpu
