// Which parameters one launch may update at once.
#pragma once

#include <span>
#include <vector>

#include "fusegrad/optimizers.h"

namespace fusegrad::optimizers {

// Its weights have one dtype, and share no memory: one such update would undo the other.
struct Turn {
  DType dtype = DType::kFloat32;
  std::vector<size_t> places;
};

std::vector<Turn> in_turns(std::span<const TrainedParameter> parameters);

}  // namespace fusegrad::optimizers
