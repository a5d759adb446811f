// The CPU's sweep.
#include "ops/attention/cpu/pairs.h"
#include "ops/attention/cpu/transfers.h"

namespace fusegrad::attention::cpu {
namespace FUSEGRAD_ISA_NAMESPACE {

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
    if constexpr (std::is_same_v<Real, float>) {
      if (problem_.dtype == DType::kFloat16) return visit(Transfers<Float16>{});
      if (problem_.dtype == DType::kBFloat16) return visit(Transfers<BFloat16>{});
    }
    visit(Transfers<Real>{});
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
