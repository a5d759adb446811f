// Shares all the parameters of a step among the threads at once.
#include <algorithm>
#include <vector>

#include "core/choices.h"
#include "ops/optimizers/update.h"

namespace fusegrad::optimizers::cpu {
namespace {

constexpr int64_t kTaskElements = 32768;

template <class Real>
void run_all(const Context& context, DType dtype, const Rule& rule,
             std::span<const Update> updates) {
  const auto piece_of = [&](const Update& update) {
    return rule.is_adam ? kTaskElements
                        : round_up(kTaskElements, greater<int64_t>(update.width, 1));
  };
  std::vector<Factors<Real>> factors;
  std::vector<int64_t> first_tasks{0};
  for (const Update& update : updates) {
    factors.push_back(begin_step<Real>(rule, update));
    first_tasks.push_back(first_tasks.back() +
                          ceil_div(update.rows * update.width, piece_of(update)));
  }
  with_isa(chosen_isa(), [&](auto isa) {
    for_each_task(context, first_tasks.back(), [&](int64_t task) {
      const auto index = std::ranges::upper_bound(first_tasks, task) - first_tasks.begin() - 1;
      const Update& update = updates[index];
      const int64_t begin = (task - first_tasks[index]) * piece_of(update);
      run_range<isa>(dtype, rule.is_adam, &factors[index], update, begin,
                     lesser(begin + piece_of(update), update.rows * update.width));
    });
  });
}

}  // namespace

void run(const Context& context, DType dtype, const Rule& rule, std::span<const Update> updates) {
  if (dtype == DType::kFloat64) return run_all<double>(context, dtype, rule, updates);
  run_all<float>(context, dtype, rule, updates);
}

}  // namespace fusegrad::optimizers::cpu
