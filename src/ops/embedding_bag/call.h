// What the bag operators share: checking and staging the bags.
#pragma once

#include "fusegrad/embedding_bag.h"
#include "ops/embedding/call.h"
#include "ops/embedding_bag/passes.h"

namespace fusegrad::bags {

inline constexpr Check kCheck{"embedding_bag"};

// Validates them for a table of `rows`, and gives the number of bags. These read no data.
int64_t count_bags(const BaggedIds& given, int64_t rows);
void check_sample_weights(const OptionalView& weights, const BaggedIds& given, BagMode mode,
                          DType dtype);

EmbeddingBag::Outputs<TensorSpec> outputs_of(BagMode mode, DType dtype, int64_t bags,
                                             int64_t width);

struct StagedBags {
  Bags bags;
  Ids ids;
};

// On the CPU it checks the values of the offsets, and with `checks_ids` of the ids that they cover.
StagedBags read_bags(const Context& context, embedding::TableCall& call, const BaggedIds& given,
                     int64_t rows, bool checks_ids = true);
Factors read_sample_weights(embedding::TableCall& call, const OptionalView& weights);

}  // namespace fusegrad::bags
