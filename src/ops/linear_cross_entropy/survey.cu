// The passes that take a few numbers for each row.
#include "core/cuda/reduce.h"
#include "ops/linear_cross_entropy/passes.h"

namespace fusegrad::cross_entropy {
namespace {

constexpr int kSurveyThreads = 1024;
constexpr int kReportThreads = 256;

// One block takes all rows, and each of its warps a range of them.
template <class Real>
class Surveyor {
 public:
  FUSEGRAD_DEVICE explicit Surveyor(const Survey& pass) : pass_(pass) {}

  FUSEGRAD_DEVICE void run() {
    int own = 0;
    for_each_row([&](int64_t row, int target) {
      if (target == kIgnored) return;
      ++own;
      of_targets_ += rule().template weight_of<Real>(target);
      if (pass_.boosts) note_upstream(row);
    });
    int count = 0;
    const int before = sum_of_earlier_warps(own, count);
    pack(before, count);
    weigh_classes();
    const double of_targets = cuda::sum_across(of_targets_);
    const double of_classes = cuda::sum_across(of_classes_);
    const double factor = pass_.boosts ? boost() : 1;
    if (cuda::thread_x() == 0) pass_.conclude(count, of_targets, of_classes, factor);
  }

 private:
  static constexpr int kIgnored = -2;
  static constexpr int kInFlight = 8;

  [[nodiscard]] FUSEGRAD_DEVICE const Rule& rule() const { return pass_.rule; }
  static FUSEGRAD_DEVICE int lane() { return cuda::thread_x() % kWarpSize; }
  static FUSEGRAD_DEVICE int warp() { return cuda::thread_x() / kWarpSize; }
  static FUSEGRAD_DEVICE int warps() { return cuda::threads_x() / kWarpSize; }

  // Whole warps call `visit(row, target)`, so some rows lie past the end. Those count as ignored,
  // and so does one with a bad target, since other threads run on for a while after an assert.
  template <class Visit>
  FUSEGRAD_DEVICE void for_each_row(Visit visit) const {
    constexpr int64_t kStep = int64_t{kInFlight} * kWarpSize;
    const int64_t rows = pass_.packing.rows;
    const int64_t range = round_up(ceil_div<int64_t>(rows, warps()), kStep);
    const int64_t end = lesser(rows, (warp() + 1) * range);
    for (int64_t first = warp() * range; first < end; first += kStep) {
      int targets[kInFlight];
      bool all_allowed = true;
      FUSEGRAD_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int64_t row = first + (i * kWarpSize + lane());
        const int64_t target = pass_.target_of(lesser(row, end - 1));
        const bool counts = row < end && target != pass_.ignore_index;
        all_allowed &= !counts || rule().allows(target);
        targets[i] = counts && rule().allows(target) ? static_cast<int>(target) : kIgnored;
      }
      if (!all_allowed) cuda::fail_assertion("linear_cross_entropy: a target is not a class");
      FUSEGRAD_UNROLL
      for (int i = 0; i < kInFlight; ++i) visit(first + (i * kWarpSize + lane()), targets[i]);
    }
  }

  static FUSEGRAD_DEVICE int sum_of_earlier_warps(int own, int& total) {
    int* of_warps = reinterpret_cast<int*>(cuda::shared_memory());
    for (int mask = kWarpSize / 2; mask > 0; mask /= 2) own += cuda::shuffle_xor(own, mask);
    if (lane() == 0) of_warps[warp()] = own;
    cuda::sync_block();
    int before = 0;
    for (int each = 0; each < warps(); ++each) {
      if (each == warp()) before = total;
      total += of_warps[each];
    }
    cuda::sync_block();
    return before;
  }

  FUSEGRAD_DEVICE void pack(int next, int count) const {
    const Packing& packing = pass_.packing;
    for_each_row([&](int64_t row, int target) {
      const uint32_t counted = cuda::ballot(target != kIgnored);
      const int place = next + cuda::count_bits(counted & ((1U << lane()) - 1));
      next += cuda::count_bits(counted);
      if (row >= packing.rows) return;
      packing.places[row] = target == kIgnored ? -1 : place;
      if (row >= count) packing.sources[row] = packing.targets[row] = -1;
      if (target == kIgnored) return;
      packing.sources[place] = static_cast<int32_t>(row);
      packing.targets[place] = target;
    });
  }

  FUSEGRAD_DEVICE void note_upstream(int64_t row) {
    FUSEGRAD_NO_UNROLL
    for (int part = 0; part < greater(rule().per_row(), 1); ++part) {
      steepest_ = greater(steepest_, magnitude(rule().template upstream_of<Real>(row, part)));
    }
  }

  FUSEGRAD_DEVICE void weigh_classes() {
    if (rule().weights == nullptr || rule().result == Result::kSummaries) heaviest_ = 1;
    if (rule().weights == nullptr) {
      of_classes_ = cuda::thread_x() == 0 ? static_cast<double>(rule().classes) : 0;
    } else if (pass_.boosts || rule().smoothing != 0) {
      FUSEGRAD_UNROLL_BY(8)
      for (int64_t each = cuda::thread_x(); each < rule().classes; each += cuda::threads_x()) {
        const Real weight = static_cast<const Real*>(rule().weights)[each];
        of_classes_ += weight;
        heaviest_ = greater(heaviest_, magnitude(weight));
      }
    }
  }

  // A slope is at most three times the greatest upstream gradient times the greatest weight. This
  // brings that product to just under 2^14, and float16 ends at 2^16.
  [[nodiscard]] FUSEGRAD_DEVICE double boost() const {
    const auto most = [](Real a, Real b) { return greater(a, b); };
    const double bound = static_cast<double>(cuda::reduce_across(steepest_, most)) *
                         cuda::reduce_across(heaviest_, most);
    if (!(bound > 0 && bound < kInfinity<double>)) return 1;
    return std::ldexp(1.0, lesser(greater(13 - std::ilogb(bound), -100), 100));
  }

  const Survey& pass_;
  double of_targets_ = 0;
  double of_classes_ = 0;
  Real steepest_ = 0;
  Real heaviest_ = 0;
};

template <class Real>
FUSEGRAD_KERNEL(kSurveyThreads)
survey_kernel(FUSEGRAD_CONSTANT Survey pass) {
  cuda::await_earlier_kernels();
  cuda::admit_next_kernel();
  Surveyor<Real>(pass).run();
}

template <class Real>
FUSEGRAD_KERNEL(kReportThreads)
report_kernel(FUSEGRAD_CONSTANT Report pass) {
  cuda::await_earlier_kernels();
  cuda::admit_next_kernel();
  const int64_t row = int64_t{cuda::block_index()} * kReportThreads + cuda::thread_x();
  if (row < pass.size()) pass.write<Real>(row);
}

}  // namespace

void launch(const Context& context, const Survey& pass) {
  const int64_t weights = pass.rule.weights == nullptr ? 0 : pass.rule.classes;
  const int64_t wanted =
      std::clamp<int64_t>(greater(pass.packing.rows, weights) / 8, kWarpSize, kSurveyThreads);
  cuda::launch(context,
               pass.wide == DType::kFloat64 ? cuda::handle_of<&survey_kernel<double>>()
                                            : cuda::handle_of<&survey_kernel<float>>(),
               {1, static_cast<int>(std::bit_ceil<uint64_t>(wanted)), 1, kReductionBytes}, pass);
}

void launch(const Context& context, const Report& pass) {
  cuda::launch(context,
               pass.wide == DType::kFloat64 ? cuda::handle_of<&report_kernel<double>>()
                                            : cuda::handle_of<&report_kernel<float>>(),
               {ceil_div<int64_t>(pass.size(), kReportThreads), kReportThreads}, pass);
}

}  // namespace fusegrad::cross_entropy
