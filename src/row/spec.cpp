#include "row/spec.h"

namespace fusegrad::row {

Statistics<TensorSpec> statistics_spec(const TensorSpec& like, size_t row_dims, NormKind kind) {
  TensorSpec var{accumulation_dtype(like.dtype), like.sizes};
  var.sizes.resize(row_dims);
  return {kind == NormKind::kLayer ? var : TensorSpec{var.dtype, {0}}, var};
}

void check_parameter_dtypes(const Check& check, DType dtype, const OptionalView& weight,
                            const OptionalView& bias) {
  if (weight) check.dtype("weight", *weight, dtype, accumulation_dtype(dtype));
  if (bias) check.dtype("bias", *bias, dtype, accumulation_dtype(dtype));
}

void check_parameter_gradients(const Check& check, const OptionalView& weight,
                               const OptionalView& bias, const ParameterGradients& gradients) {
  const auto check_one = [&](const char* name, const OptionalOutput& gradient,
                             const OptionalView& parameter) {
    if (!gradient) return;
    if (!parameter) check.fail(name, " must be left out when its parameter is");
    check.shape(name, *gradient, parameter->sizes);
    check.dtype(name, *gradient, parameter->dtype, accumulation_dtype(parameter->dtype));
  };
  check_one("d_weight", gradients.d_weight, weight);
  check_one("d_bias", gradients.d_bias, bias);
}

}  // namespace fusegrad::row
