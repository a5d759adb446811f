// Hands each pass to the GPU, or to the CPU's threads.
#include "ops/linear_cross_entropy/passes.h"

#include <algorithm>

#include "core/choices.h"

namespace fusegrad::cross_entropy {
namespace {

template <class Pass>
bool ran_on_gpu([[maybe_unused]] const Context& context, [[maybe_unused]] const Pass& pass) {
  if constexpr (kCudaBuilt) {
    if (context.device == Device::kCuda) launch(context, pass);
  }
  return context.device == Device::kCuda;
}

template <class Pass>
void share_rows(const Context& context, const Pass& pass, int64_t columns) {
  constexpr int64_t kTaskElements = 16384;
  with_isa(chosen_isa(), [&](auto isa) {
    for_each_range(context, pass.rows, ceil_div(kTaskElements, columns + 1),
                   [&](int64_t begin, int64_t end) { run_rows<isa>(pass, begin, end); });
  });
}

template <class Real>
void survey(const Survey& pass) {
  const auto& [rows, places, sources, targets, totals] = pass.packing;
  const Rule& rule = pass.rule;
  std::fill_n(sources, rows, -1);
  int32_t count = 0;
  double of_targets = 0;
  for (int32_t row = 0; row < rows; ++row) {
    const int64_t target = pass.target_of(row);
    places[row] = target == pass.ignore_index ? -1 : count;
    if (places[row] < 0) continue;
    if (!rule.allows(target)) {
      kCheck.fail_as_index("target must be in [0, ", rule.classes, "), but holds ", target);
    }
    sources[count] = row;
    targets[count++] = static_cast<int32_t>(target);
    of_targets += rule.weight_of<Real>(target);
  }
  double of_classes = 0;
  for (int64_t each = 0; rule.smoothing != 0 && each < rule.classes; ++each) {
    of_classes += rule.weight_of<Real>(each);
  }
  pass.conclude(count, of_targets, of_classes, 1);
}

}  // namespace

void run(const Context& context, const Survey& pass) {
  if (ran_on_gpu(context, pass)) return;
  pass.wide == DType::kFloat64 ? survey<double>(pass) : survey<float>(pass);
}

void run(const Context& context, const Move& pass) {
  if (pass.rows == 0 || pass.columns == 0 || ran_on_gpu(context, pass)) return;
  share_rows(context, pass, pass.columns);
}

void run(const Context& context, const Softmax& pass) {
  if (!ran_on_gpu(context, pass)) share_rows(context, pass, pass.rule.classes);
}

void run(const Context& context, const Report& pass) {
  if (ran_on_gpu(context, pass)) return;
  constexpr int64_t kTaskRows = 2048;
  for_each_range(context, pass.size(), kTaskRows, [&](int64_t row, int64_t end) {
    for (; row < end; ++row) {
      pass.wide == DType::kFloat64 ? pass.write<double>(row) : pass.write<float>(row);
    }
  });
}

}  // namespace fusegrad::cross_entropy
