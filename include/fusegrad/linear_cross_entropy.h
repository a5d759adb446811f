// The cross-entropy of a linear layer's logits, which are never all in memory:
//
//   z = logit_scale * (input @ linear_weight^T + linear_bias), or softcap * tanh(z / softcap)
//   loss = -sum over c of weight[c] * share(c) * log_softmax(z)[c]
//   share(c) = (1 - label_smoothing) * (c == target) + label_smoothing / classes
#pragma once

#include <cstdint>
#include <optional>

#include "fusegrad/context.h"
#include "fusegrad/matmul.h"
#include "fusegrad/tensor.h"

namespace fusegrad {

// All results but the gradients have the accumulation type of `input`.
struct LinearCrossEntropy {
  enum class Result : uint8_t {
    // [...]
    kLosses,
    // Their sum, over that of weight[target]. Of nothing it is NaN, with zero gradients.
    kMean,
    kSum,
    // [..., 3], for a head that is split by class: the log-sum-exp of the classes other than the
    // target, the target's logit, and with smoothing the sum of weight * z. A target of -1 is none
    // of these classes. Whatever does not apply is 0.
    kSummaries,
  };

  // The gradients that forward takes while it has the logits. Backward only scales those, and
  // computes the logits again for any other. kLosses allows only `input`, and kSummaries none.
  struct Ahead {
    bool input = false;
    bool weight = false;
    bool bias = false;
  };

  // [..., width]. A row whose target is `ignore_index` plays no part, whatever it holds.
  TensorView input;
  // [classes, width]. This, the bias and `weight` have the input's dtype or its accumulation type.
  TensorView linear_weight;
  // [...], int32 or int64. One that is no class throws on the CPU, and asserts on the GPU.
  TensorView target;
  // [classes]
  OptionalView linear_bias{};
  OptionalView weight{};
  Result result = Result::kMean;
  int64_t ignore_index = -100;
  double label_smoothing = 0;
  double logit_scale = 1;
  std::optional<double> softcap{};
  Ahead ahead{};

  // Only backward can read these. Slopes that are not taken ahead have the shape [0].
  template <class View>
  struct Saved {
    View summaries{};
    View input_slopes{};
    View weight_slopes{};
    View bias_slopes{};
    View unit{};
  };

  template <class View>
  struct Outputs {
    View loss;
    Saved<View> saved;
  };

  // Each has its operand's shape, and the input's dtype or its accumulation type.
  struct Gradients {
    OptionalOutput d_input{};
    OptionalOutput d_weight{};
    OptionalOutput d_bias{};
  };
};

// Validates the arguments and gives the shapes and dtypes of the outputs. Reads no data.
LinearCrossEntropy::Outputs<TensorSpec> infer(const LinearCrossEntropy& op);

// On the CPU, `gemm` is called from the context's threads, and never in 16 bits.
void forward(const Context& context, const Gemm& gemm, const LinearCrossEntropy& op,
             const LinearCrossEntropy::Outputs<OutputView>& outputs);

void backward(const Context& context, const Gemm& gemm, const LinearCrossEntropy& op,
              const TensorView& d_loss, const LinearCrossEntropy::Saved<TensorView>& saved,
              const LinearCrossEntropy::Gradients& gradients);

}  // namespace fusegrad
