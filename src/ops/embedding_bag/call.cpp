#include "ops/embedding_bag/call.h"

#include <algorithm>
#include <utility>

#include "fusegrad/norm.h"

namespace fusegrad::bags {
namespace {

[[noreturn]] void refuse_offset(int64_t index, int64_t offset, int64_t earlier, int64_t last) {
  kCheck(index > 0, "offsets must start at 0, but starts at ", offset);
  kCheck(offset <= last, "offsets must be at most ", last, ", but holds ", offset);
  kCheck.fail("offsets must not fall, but goes from ", earlier, " to ", offset);
}

// Returns the length of the longest bag.
int64_t check_offsets(const Bags& bags) {
  int64_t longest = 0;
  int64_t earlier = 0;
  const auto walk = [&, count = bags.listed_offsets, last = bags.positions](const auto* offsets) {
    for (int64_t i = 0; i < count; ++i) {
      const int64_t offset = offsets[i];
      if (offset < earlier || offset > last || (i == 0 && offset != 0)) [[unlikely]] {
        refuse_offset(i, offset, earlier, last);
      }
      longest = std::max(longest, offset - std::exchange(earlier, offset));
    }
  };
  if (bags.offsets.is_int64) {
    walk(static_cast<const int64_t*>(bags.offsets.data));
  } else {
    walk(static_cast<const int32_t*>(bags.offsets.data));
  }
  return bags.count > 0 ? std::max(longest, bags.unchecked(bags.count - 1).size()) : 0;
}

}  // namespace

int64_t count_bags(const BaggedIds& given, int64_t rows) {
  const auto& [indices, offsets, include_last_offset, padding_idx, has_gaps] = given;
  kCheck.integral("indices", indices);
  kCheck.padding_idx(padding_idx, rows);
  if (offsets) {
    kCheck.rank("offsets", *offsets, 1);
    kCheck.integral("offsets", *offsets);
  }
  kCheck(indices.sizes.size() == (offsets ? 1 : 2),
         "indices must have 1 dimension with offsets or 2 without, but has shape ", indices.sizes,
         offsets ? " with them" : " without");
  if (!offsets) return indices.sizes[0];
  kCheck(!include_last_offset || offsets->sizes[0] > 0,
         "offsets must have at least one element, but has none");
  return offsets->sizes[0] - (include_last_offset ? 1 : 0);
}

void check_sample_weights(const OptionalView& weights, const BaggedIds& given, BagMode mode,
                          DType dtype) {
  if (!weights) return;
  kCheck.shape("per_sample_weights", *weights, given.indices.sizes);
  kCheck.dtype("per_sample_weights", *weights, dtype, accumulation_dtype(dtype));
  kCheck(mode == BagMode::kSum, "mode must be 'sum' with per_sample_weights, but is '",
         mode == BagMode::kMean ? "mean'" : "max'");
}

EmbeddingBag::Outputs<TensorSpec> outputs_of(BagMode mode, DType dtype, int64_t bags,
                                             int64_t width) {
  return {{dtype, {bags, width}},
          {accumulation_dtype(dtype), {mode == BagMode::kMean ? bags : 0}},
          {DType::kInt64, mode == BagMode::kMax ? Dims{bags, width} : Dims{0}}};
}

StagedBags read_bags(const Context& context, embedding::TableCall& call, const BaggedIds& given,
                     int64_t rows, bool checks_ids) {
  Bags bags{.count = count_bags(given, rows), .positions = given.indices.numel()};
  int64_t read = bags.positions;
  if (given.offsets) {
    bags.offsets = Integers::read(call.staging, "offsets", *given.offsets);
    bags.listed_offsets = given.offsets->sizes[0];
    bags.bags_per_position =
        static_cast<float>(bags.count) / static_cast<float>(std::max<int64_t>(bags.positions, 1));
    bags.longest = context.device == Device::kCpu ? check_offsets(bags) : bags.positions;
    if (context.device == Device::kCpu) read = bags.count > 0 ? bags.start(bags.count) : 0;
  } else {
    bags.longest = given.indices.sizes[1];
  }
  if (!checks_ids && rows > 0) {
    return {bags,
            {call.staging.read_contiguous("indices", given.indices), bags.positions, rows,
             given.indices.dtype == DType::kInt64, given.has_gaps}};
  }
  return {bags, call.read_ids("indices", given.indices, rows, given.has_gaps,
                              [read](int64_t position) { return position >= read; })};
}

Factors read_sample_weights(embedding::TableCall& call, const OptionalView& weights) {
  if (!weights) return {};
  return {call.staging.read_contiguous("per_sample_weights", *weights), weights->dtype};
}

}  // namespace fusegrad::bags
