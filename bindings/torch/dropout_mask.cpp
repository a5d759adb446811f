#include "fusegrad/dropout_mask.h"

#include "call.h"

namespace fusegrad::bindings {
namespace {

Tensor dropout_mask(const Tensor& seed, int64_t rows, int64_t width, double dropout_ratio) {
  TorchCall call("dropout_mask", seed);
  const Output mask = call.output(dropout_mask_spec(rows, width, dropout_ratio));
  fusegrad::dropout_mask(call.context(), rows, width, dropout_ratio, call.seed(seed, dropout_ratio),
                         mask.view);
  return mask.tensor;
}

}  // namespace

FUSEGRAD_REGISTER(dropout_mask)

}  // namespace fusegrad::bindings
