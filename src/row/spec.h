// What the specs of all the norms share.
#pragma once

#include "core/check.h"
#include "fusegrad/norm.h"

namespace fusegrad::row {

Statistics<TensorSpec> statistics_spec(const TensorSpec& like, size_t row_dims, NormKind kind);

template <class View>
void check_statistics(const Check& check, const Statistics<View>& given,
                      const Statistics<TensorSpec>& expected) {
  check.matches("mean", given.mean, expected.mean);
  check.matches("var", given.var, expected.var);
}

// The checks that every norm makes of its parameters and their gradients.
void check_parameter_dtypes(const Check& check, DType dtype, const OptionalView& weight,
                            const OptionalView& bias);
void check_parameter_gradients(const Check& check, const OptionalView& weight,
                               const OptionalView& bias, const ParameterGradients& gradients);

}  // namespace fusegrad::row
