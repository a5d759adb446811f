#include "ops/optimizers/turns.h"

#include <algorithm>
#include <utility>

namespace fusegrad::optimizers {
namespace {

// The addresses that a weight spans.
struct Reach {
  int64_t begin;
  int64_t end;
  size_t place;
};

Reach reach_of(const TensorView& view, size_t place) {
  const auto address = reinterpret_cast<int64_t>(view.data);
  if (view.numel() == 0) return {address, address, place};
  Reach reach{address, address + size_of(view.dtype), place};
  for (size_t dim = 0; dim < view.sizes.size(); ++dim) {
    const int64_t bytes = view.strides[dim] * (view.sizes[dim] - 1) * size_of(view.dtype);
    (bytes < 0 ? reach.begin : reach.end) += bytes;
  }
  return reach;
}

}  // namespace

std::vector<Turn> in_turns(std::span<const TrainedParameter> parameters) {
  std::vector<Reach> reaches(parameters.size());
  for (size_t i = 0; i < parameters.size(); ++i) reaches[i] = reach_of(parameters[i].weight, i);
  std::ranges::sort(reaches, {},
                    [](const Reach& each) { return std::pair(each.begin, each.place); });
  std::vector<Turn> turns;
  std::vector<int64_t> ends;
  for (const auto& [begin, end, place] : reaches) {
    const DType dtype = parameters[place].weight.dtype;
    size_t turn = 0;
    while (turn < turns.size() && (turns[turn].dtype != dtype || ends[turn] > begin)) ++turn;
    if (turn == turns.size()) {
      turns.push_back({dtype, {}});
      ends.emplace_back();
    }
    turns[turn].places.push_back(place);
    ends[turn] = end;
  }
  return turns;
}

}  // namespace fusegrad::optimizers
