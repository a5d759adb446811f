// Sums, means and maxima of bags of a table's rows, and their gradients.
//
// Bad ids or offsets throw on the CPU, and are a device assert on the GPU.
#pragma once

#include <cstdint>

#include "fusegrad/context.h"
#include "fusegrad/embedding.h"
#include "fusegrad/sparse.h"
#include "fusegrad/tensor.h"

namespace fusegrad {

enum class BagMode : uint8_t { kSum, kMean, kMax };

struct BaggedIds {
  // [N] with `offsets`, and otherwise [B, L]; see embedding.h.
  TensorView indices;
  // Where each of the B bags starts: from 0, never falling. int32 or int64.
  OptionalView offsets{};
  // Whether one more offset says where the last bag ends. The ids from there on are not read.
  bool include_last_offset = false;
  // This id is in no bag: it is neither summed nor counted.
  int64_t padding_idx = kNoPadding;
  // Whether -1 is allowed, and is in no bag either. It can stand for a row that another rank holds.
  bool has_gaps = false;
};

// pooled[b, :] = the sum, mean or maximum of weight[id, :] over the ids of bag b, or 0 with none.
struct EmbeddingBag {
  // [rows, width]
  TensorView weight;
  BaggedIds bags;
  BagMode mode = BagMode::kMean;
  // For a sum, a factor for each id: of the table's dtype or the accumulation dtype.
  OptionalView per_sample_weights{};
  // Gives `pooled` the accumulation dtype instead of the table's.
  bool wide = false;
  // Lets the CPU write some of the outputs before it refuses a bad id, which spares it a pass.
  bool outputs_are_new = false;

  // The last two are for backward. Each has shape [0] in the other modes.
  template <class Tensor>
  struct Outputs {
    Tensor pooled;
    // Of a mean: [B], 1 / max(the bag's count, 1), of the accumulation dtype.
    Tensor scales;
    // Of a maximum: [B, width], int64. Its first place in the flattened table, or -1.
    Tensor winners;
  };
};

// Validates the arguments and gives the shape and dtype of every output. Reads no data.
EmbeddingBag::Outputs<TensorSpec> infer(const EmbeddingBag& op);

void forward(const Context& context, const EmbeddingBag& op,
             const EmbeddingBag::Outputs<OutputView>& outputs);

// The table's gradient, of `d_out`'s dtype: summed in a fixed order, and rounded once.
struct EmbeddingBagBackward {
  TensorView d_out;
  // As forward took or gave them.
  BaggedIds bags;
  BagMode mode = BagMode::kMean;
  OptionalView per_sample_weights{};
  TensorView scales;
  TensorView winners;
  int64_t num_weights = 0;
  // Divides each row by how often the bags name it. Not for a maximum.
  bool scale_grad_by_freq = false;
};

TensorSpec infer(const EmbeddingBagBackward& op);

void backward(const Context& context, const EmbeddingBagBackward& op, const OutputView& d_weight);
// Only the rows that the bags name. Not for a maximum.
void backward(const Context& context, const EmbeddingBagBackward& op,
              const SparseOutput& d_weight_rows);

// The sample weights' gradient: d_out[b] . weight[id] for each id of bag b, and 0 for one in none.
struct SampleWeightsBackward {
  // Of one dtype.
  TensorView d_out;
  TensorView weight;
  BaggedIds bags;
  // Gives the gradient the accumulation dtype instead of the table's.
  bool wide = false;
};

TensorSpec infer(const SampleWeightsBackward& op);

void backward(const Context& context, const SampleWeightsBackward& op,
              const OutputView& d_per_sample_weights);

}  // namespace fusegrad
