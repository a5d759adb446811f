// A block takes one row of a chunk. It reads the row once and writes it once: between the two the
// row waits in shared memory, and an end that does not fit there, being read last, in the L2 cache.
#include "core/cuda/reduce.h"
#include "core/cuda/run.h"
#include "ops/linear_cross_entropy/passes.h"

namespace fusegrad::cross_entropy {
namespace {

// By the products that know the count.
constexpr int64_t kRowsReadTogether = 128;

// float64 needs more registers.
template <class T>
constexpr int kMostThreads = sizeof(T) == 8 ? 256 : 1024;

// Without `kHasOptions` there is no bias, cap or smoothing.
template <class T, bool kHasOptions>
class Row {
 public:
  using Real = Wide<T>;

  FUSEGRAD_DEVICE Row(const Softmax& pass, int64_t row)
      : pass_(pass),
        dots_(static_cast<T*>(pass.dots.data) + row * pass.dots.stride),
        classes_(static_cast<int>(pass.rule.classes)),
        target_(pass.packing.targets[pass.first + row]),
        scale_(static_cast<Real>(pass.rule.scale)),
        cap_(kHasOptions ? static_cast<Real>(pass.rule.cap) : 0),
        inverse_cap_(cap_ == 0 ? 0 : 1 / cap_),
        smooths_(kHasOptions && pass.rule.smoothing != 0) {}

  FUSEGRAD_DEVICE void clear() const {
    for (int pack = cuda::thread_x(); pack < packs(); pack += cuda::threads_x()) {
      Pack{}.store(dots_ + pack * kSize);
    }
  }

  [[nodiscard]] FUSEGRAD_DEVICE Tally<Real> tally() const {
    Tally<Real> tally{-kLargest<Real>, 0, own_logit(), 0};
    // Of the classes in `tally.weighted`.
    Real mass = 0;
    const int step = cuda::threads_x();
    for (int first = cuda::thread_x(); first < packs(); first += kInFlight * step) {
      Pack loaded[kInFlight];
      FUSEGRAD_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int pack = first + i * step;
        loaded[i] = pack < packs() ? Pack::load(dots_ + pack * kSize) : Pack{};
      }
      prefetch_round(first - cuda::thread_x() + kInFlight * step);
      FUSEGRAD_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int pack = first + i * step;
        if (pack < pass_.held_packs) held()[pack] = loaded[i];
        if (pack < packs()) add(tally, mass, loaded[i], pack * kSize);
      }
    }
    const Real top = cuda::reduce_across(tally.top, [](Real a, Real b) { return greater(a, b); });
    raise(tally, mass, top);
    tally.sum = cuda::sum_across(tally.sum);
    if (!smooths_) return tally;
    tally.weighted = cuda::sum_across(tally.weighted);
    if (target_ >= 0) {
      tally.weighted += pass_.rule.weight_of<Real>(target_) * (tally.own - tally.pivot());
    }
    return tally;
  }

  // Each thread takes the packs that it read, and the latest first.
  FUSEGRAD_DEVICE void differentiate(const Tally<Real>& tally,
                                     const RowSlopes<Real>& slopes) const {
    const Real each = tally.sum == 0 ? 0 : slopes.of_others / tally.sum;
    const int step = cuda::threads_x();
    const int last = cuda::thread_x() + (ceil_div(packs() - cuda::thread_x(), step) - 1) * step;
    Pack next = last < 0 ? Pack{} : again(last);
    for (int pack = last; pack >= 0; pack -= step) {
      const int first = pack * kSize;
      Real logits[kSize];
      to_logits(next, first, logits);
      if (pack >= step) next = again(pack - step);
      Real values[kSize];
      for (int i = 0; i < kSize; ++i) values[i] = exp(logits[i] - tally.top) * each;
      for_each_exception(first, [&](int i) { values[i] = slopes.of_own; });
      if (smooths_) {
        const Reals weights = weights_from(first);
        for (int i = 0; i < kSize; ++i) values[i] += slopes.of_weight * weights[i];
      }
      if (cap_ != 0) {
        for (int i = 0; i < kSize; ++i) {
          values[i] *= (1 + logits[i] * inverse_cap_) * (1 - logits[i] * inverse_cap_);
        }
      }
      for_each_exception(first, [&](int i) {
        if (first + i >= classes_) values[i] = 0;
      });
      Pack::rounded(values).store(dots_ + first);
    }
  }

 private:
  static constexpr int kSize = 16 / sizeof(T);
  static constexpr int kInFlight = kHasOptions ? 2 : 4;
  using Pack = cuda::Run<T, kSize>;
  using Reals = cuda::Run<Real, kSize>;

  static FUSEGRAD_DEVICE Real exp(Real value) {
    if constexpr (sizeof(T) == 2) {
      return cuda::quick_exp(value);
    } else {
      return std::exp(value);
    }
  }

  static FUSEGRAD_DEVICE Pack* held() {
    return reinterpret_cast<Pack*>(cuda::shared_memory() + kReductionBytes);
  }

  [[nodiscard]] FUSEGRAD_DEVICE int packs() const { return ceil_div(classes_, kSize); }

  // Memory would otherwise be idle while the block computes. Two packs make a sector.
  FUSEGRAD_DEVICE void prefetch_round(int first) const {
    const int end = lesser(first + kInFlight * cuda::threads_x(), packs());
    for (int pack = first + 2 * cuda::thread_x(); pack < end; pack += 2 * cuda::threads_x()) {
      cuda::prefetch_to_l2(dots_ + pack * kSize);
    }
  }

  [[nodiscard]] FUSEGRAD_DEVICE Pack again(int pack) const {
    if (pack < pass_.held_packs) return held()[pack];
    return Pack::load(dots_ + pack * kSize);
  }

  [[nodiscard]] FUSEGRAD_DEVICE const Real* bias() const {
    return kHasOptions ? static_cast<const Real*>(pass_.rule.bias) : nullptr;
  }

  [[nodiscard]] FUSEGRAD_DEVICE Real capped(Real logit) const {
    return cap_ * std::tanh(logit * inverse_cap_);
  }

  // The barriers of the row's sums stand between this read and the row's writes.
  [[nodiscard]] FUSEGRAD_DEVICE Real own_logit() const {
    if (target_ < 0) return 0;
    const Real dot = cuda::Run<T, 1>::load(dots_ + target_)[0];
    const Real logit = (bias() == nullptr ? dot : dot + bias()[target_]) * scale_;
    return cap_ == 0 ? logit : capped(logit);
  }

  FUSEGRAD_DEVICE void to_logits(const Pack& dots, int first, Real (&logits)[kSize]) const {
    for (int i = 0; i < kSize; ++i) logits[i] = dots[i];
    if (bias() != nullptr) {
      const Reals terms = Reals::load(bias() + first);
      for (int i = 0; i < kSize; ++i) logits[i] += terms[i];
    }
    for (Real& logit : logits) logit *= scale_;
    if (cap_ == 0) return;
    for (Real& logit : logits) logit = capped(logit);
  }

  // Calls `visit(i)` for the pack's target and padding, which few packs have.
  template <class Visit>
  FUSEGRAD_DEVICE void for_each_exception(int first, Visit visit) const {
    if (static_cast<uint32_t>(target_ - first) >= kSize && first + kSize <= classes_) return;
    FUSEGRAD_UNROLL
    for (int i = 0; i < kSize; ++i) {
      if (first + i == target_ || first + i >= classes_) visit(i);
    }
  }

  [[nodiscard]] FUSEGRAD_DEVICE Reals weights_from(int first) const {
    const auto* weights = static_cast<const Real*>(pass_.rule.weights);
    Reals loaded;
    for (Real& weight : loaded.words) weight = 1;
    if (weights != nullptr) loaded = Reals::load(weights + first);
    return loaded;
  }

  FUSEGRAD_DEVICE void raise(Tally<Real>& tally, Real mass, Real top) const {
    const Real pivot = tally.pivot();
    tally.sum *= exp(tally.top - top);
    tally.top = top;
    if (smooths_ && mass != 0) tally.weighted += mass * (pivot - tally.pivot());
  }

  FUSEGRAD_DEVICE void add(Tally<Real>& tally, Real& mass, const Pack& dots, int first) const {
    Real logits[kSize];
    to_logits(dots, first, logits);
    for_each_exception(first, [&](int i) { logits[i] = -kInfinity<Real>; });
    Real top = tally.top;
    for (const Real logit : logits) top = std::fmax(top, logit);
    raise(tally, mass, top);
    Real part = 0;
    for (const Real logit : logits) part += exp(logit - top);
    tally.sum += part;
    if (!smooths_) return;
    const Real pivot = tally.pivot();
    Reals weights = weights_from(first);
    for_each_exception(first, [&](int i) {
      logits[i] = pivot;
      weights.words[i] = 0;
    });
    part = 0;
    for (int i = 0; i < kSize; ++i) {
      part += weights[i] * (logits[i] - pivot);
      mass += weights[i];
    }
    tally.weighted += part;
  }

  const Softmax& pass_;
  T* dots_;
  int classes_;
  int target_;
  Real scale_;
  Real cap_;
  Real inverse_cap_;
  bool smooths_;
};

template <class T, bool kHasOptions>
FUSEGRAD_KERNEL(kMostThreads<T>)
softmax_kernel(FUSEGRAD_CONSTANT Softmax pass) {
  cuda::await_earlier_kernels();
  const Packing& packing = pass.packing;
  const int64_t place = pass.first + cuda::block_index();
  const Row<T, kHasOptions> row(pass, cuda::block_index());
  if (place >= packing.totals->count) {
    const auto read = round_up<int64_t>(packing.totals->count - pass.first, kRowsReadTogether);
    if (pass.differentiates && (pass.clears_all || cuda::block_index() < read)) row.clear();
    return;
  }
  const auto tally = row.tally();
  if (cuda::thread_x() == 0) pass.tallies.store(place, tally);
  if (!pass.differentiates) return;
  // A single warp has passed no barrier since it read the target's logit.
  cuda::sync_warp();
  row.differentiate(tally, pass.rule.slopes(*packing.totals, tally, packing.sources[place],
                                            packing.targets[place]));
}

}  // namespace

void launch(const Context& context, const Softmax& pass) {
  const Rule& rule = pass.rule;
  with_float_type(pass.dots.dtype, [&]<class T>(T /*zero*/) {
    const bool has_options = rule.bias != nullptr || rule.cap != 0 || rule.smoothing != 0;
    // float64 serves for checks, and has only the general kernel.
    const cuda::Kernel kernel = has_options ? cuda::handle_of<&softmax_kernel<T, true>>()
                                            : cuda::handle_of<&softmax_kernel<T, sizeof(T) == 8>>();
    cuda::launch(context, kernel,
                 {pass.rows, lesser(pass.threads, kMostThreads<T>), 1,
                  kReductionBytes + 16 * pass.held_packs},
                 pass);
  });
}

}  // namespace fusegrad::cross_entropy
