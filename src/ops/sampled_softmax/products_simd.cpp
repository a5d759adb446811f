// The CPU's products, and what becomes of each tile.
#include "core/simd.h"
#include "ops/sampled_softmax/products.h"

namespace fusegrad::sampled_softmax::cpu {
namespace FUSEGRAD_ISA_NAMESPACE {

// The rows and vectors of sums that stay in registers.
constexpr int kRows = 4;
constexpr int kVectors = FUSEGRAD_ISA == 2 ? 4 : 2;
// Terms that are summed apart, and whose rows of the second factor stay in the first cache.
constexpr int kDepth = 64;

template <class Real>
struct Factor {
  const Real* data;
  int64_t line_stride;
  int64_t term_stride;
};

template <class Real>
class Tile {
 public:
  Tile(const Product& product, const Product::Task& task)
      : product_(product),
        task_(task),
        rows_(static_cast<int>(lesser<int64_t>(task.rows - task.row, kSide))),
        columns_(static_cast<int>(lesser<int64_t>(product.across() - task.column, kSide))) {}

  void multiply() {
    const auto* queries = static_cast<const Real*>(product_.query_rows);
    const auto* negatives = static_cast<const Real*>(product_.negative_rows);
    const auto* slopes = static_cast<const Real*>(product_.slopes);
    const int64_t width = product_.width;
    switch (product_.form) {
      case Form::kScores: return multiply({queries, width, 1}, {negatives, width, 1});
      case Form::kOfQueries: return multiply({slopes, product_.columns, 1}, {negatives, 1, width});
      default: return multiply({slopes, 1, product_.columns}, {queries, 1, width});
    }
  }

  void store_sums() const {
    for (int i = 0; i < rows_; ++i) {
      Real* out = static_cast<Real*>(product_.sums) + task_.column +
                  (task_.split * product_.rows() + task_.row + i) * product_.width;
      for_each_vector<kLanes>(0, columns_, [&](int64_t at, int count) {
        const Value held = task_.adds ? load(out + at, count) : Value();
        Stored<Real>::narrow(held + load(sums_[i] + at)).store(out + at, count);
      });
    }
  }

  // Stores the parts or the slopes.
  void store_scores() {
    const Rule& rule = product_.rule;
    const bool is_forward = product_.parts != nullptr;
    const Real hit_score = is_forward ? rule.hit_score.as<Real>() : kNoScore<Real>;
    const auto present =
        static_cast<int>(lesser<int64_t>(product_.negatives - task_.column, kSide));
    const auto* negatives = static_cast<const Negative<Real>*>(product_.negative_facts);
    int64_t ids[kSide];
    Real scales[kSide]{};
    Real shifts[kSide];
    for (int j = 0; j < present; ++j) {
      const auto& [id, scale, shift] = negatives[task_.column + j];
      ids[j] = id;
      scales[j] = scale;
      shifts[j] = shift;
    }
    for (int i = 0; i < rows_; ++i) {
      const int64_t slot = task_.row + i;
      const auto query = static_cast<const Query<Real>*>(product_.query_facts)[slot];
      Real* scores = sums_[i];
      for (int j = 0; j < present; ++j) scores[j] = scores[j] * scales[j] - shifts[j];
      for (int j = 0; rule.removes_hits && j < present; ++j) {
        scores[j] = ids[j] == query.positive ? hit_score : scores[j];
      }
      for (int j = present; j < round_up(columns_, kLanes); ++j) scores[j] = kNoScore<Real>;
      if (is_forward) {
        auto* parts = static_cast<Part<Real>*>(product_.parts) + slot * product_.parts_each;
        parts[task_.column / kSide] = part_of(scores);
        continue;
      }
      Real* out = static_cast<Real*>(product_.slopes) + slot * product_.columns + task_.column;
      for_each_vector<kLanes>(0, columns_, [&](int64_t at, int count) {
        const Value slopes = odds_of(scores + at, query.top) * query.factor * load(scales + at);
        Stored<Real>::narrow(slopes).store(out + at, count);
      });
    }
  }

 private:
  using Value = Pack<Real>;
  static constexpr int kSide = tile_side(sizeof(Real));
  static constexpr int kLanes = Value::kLanes;
  static constexpr int kPanel = kVectors * kLanes;

  static FUSEGRAD_INLINE Value load(const Real* from, int count = kLanes) {
    return Stored<Real>::load(from, count).widen();
  }

  FUSEGRAD_INLINE Value odds_of(const Real* scores, Real top) const {
    return exp((load(scores) - top) * product_.rule.sharpness.as<Real>());
  }

  FUSEGRAD_INLINE Part<Real> part_of(const Real* scores) const {
    Value tops = kNoScore<Real>;
    for (int at = 0; at < columns_; at += kLanes) {
      const Value next = load(scores + at);
      tops.lanes = tops.lanes < next.lanes ? next.lanes : tops.lanes;
    }
    Real top = kNoScore<Real>;
    for (int i = 0; i < kLanes; ++i) top = greater<Real>(top, tops.lanes[i]);
    Value odds;
    for (int at = 0; at < columns_; at += kLanes) odds = odds + odds_of(scores + at, base_of(top));
    return {top, odds.total()};
  }

  void multiply(Factor<Real> a, Factor<Real> b) {
    __builtin_memset(sums_, 0, round_up(rows_, kRows) * sizeof(sums_[0]));
    for (int64_t term = task_.begin; term < task_.end; term += kDepth) {
      const auto terms = static_cast<int>(lesser<int64_t>(task_.end - term, kDepth));
      for (int column = 0; column < columns_; column += kPanel) {
        pack(b.data + (task_.column + column) * b.line_stride + term * b.term_stride, b,
             lesser(columns_ - column, kPanel), terms);
        for (int row = 0; row < rows_; row += kRows) {
          add({a.data + task_.row * a.line_stride + term * a.term_stride, a.line_stride,
               a.term_stride},
              row, column, terms);
        }
      }
    }
  }

  FUSEGRAD_INLINE void pack(const Real* from, Factor<Real> b, int lines, int terms) {
    if (lines < kPanel) __builtin_memset(panel_, 0, terms * sizeof(panel_[0]));
    if (b.line_stride == 1) {
      for (int k = 0; k < terms; ++k) {
        __builtin_memcpy(panel_[k], from + k * b.term_stride, lines * sizeof(Real));
      }
      return;
    }
    for (int j = 0; j < lines; ++j) {
      for (int k = 0; k < terms; ++k) panel_[k][j] = from[j * b.line_stride + k];
    }
  }

  FUSEGRAD_INLINE void add(Factor<Real> a, int row, int column, int terms) {
    const Real* lines[kRows];
    for (int i = 0; i < kRows; ++i) lines[i] = a.data + lesser(row + i, rows_ - 1) * a.line_stride;
    Value sums[kRows * kVectors];
    for (int k = 0; k < terms; ++k) {
#pragma GCC unroll 16
      for (int n = 0; n < kRows * kVectors; ++n) {
        const Value others = load(panel_[k] + n % kVectors * kLanes);
        sums[n] = fma(others, lines[n / kVectors][k * a.term_stride], sums[n]);
      }
    }
#pragma GCC unroll 16
    for (int n = 0; n < kRows * kVectors; ++n) {
      Real* held = sums_[row + n / kVectors] + column + n % kVectors * kLanes;
      Stored<Real>::narrow(load(held) + sums[n]).store(held, kLanes);
    }
  }

  const Product& product_;
  Product::Task task_;
  int rows_;
  int columns_;
  alignas(64) Real sums_[kSide][kSide];
  alignas(64) Real panel_[kDepth][kPanel];
};

template <class Real>
void run(const Product& product, int64_t index) {
  const auto task = product.task(static_cast<uint32_t>(index), tile_side(sizeof(Real)));
  if (task.is_idle()) return;
  Tile<Real> tile(product, task);
  tile.multiply();
  product.form == Form::kScores ? tile.store_scores() : tile.store_sums();
}

}  // namespace FUSEGRAD_ISA_NAMESPACE

template <Isa kIsa>
void run_task(const Product& product, int64_t index) {
  product.dtype == DType::kFloat64 ? FUSEGRAD_ISA_NAMESPACE::run<double>(product, index)
                                   : FUSEGRAD_ISA_NAMESPACE::run<float>(product, index);
}

template void run_task<kIsa>(const Product&, int64_t);

}  // namespace fusegrad::sampled_softmax::cpu
