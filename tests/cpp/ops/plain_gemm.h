// The GEMM that the tests lend to the library.
#pragma once

#include "core/floats.h"
#include "fusegrad/matmul.h"
#include "support.h"

namespace fusegrad::testing {

// Holds the library to the contract of `GemmCall`.
inline void plain_gemm(const GemmCall& call) {
  const auto values = [&](const GemmCall::Matrices& each, int64_t rows, int64_t columns) {
    EXPECT_TRUE((each.column_stride == 1 && each.row_stride >= columns) ||
                (each.row_stride == 1 && each.column_stride >= rows));
    return values_of({each.data,
                      {call.dtype, {call.batches, rows, columns}},
                      {each.batch_stride, each.row_stride, each.column_stride}});
  };
  const Values a = values(call.a, call.m, call.k);
  const Values b = values(call.b, call.k, call.n);
  const Values bias = call.bias ? values_of({call.bias, {call.dtype, {call.n}}}) : Values(call.n);
  for (int64_t row = 0; row < call.batches * call.m; ++row) {
    const int64_t batch = row / call.m;
    for (int64_t n = 0; n < call.n; ++n) {
      const int64_t at = batch * call.c.batch_stride + row % call.m * call.c.row_stride + n;
      double sum = bias[n];
      if (call.accumulates) {
        sum = call.c_dtype == DType::kFloat64 ? load_as<double>(call.c_dtype, call.c.data, at)
                                              : load_as<float>(call.c_dtype, call.c.data, at);
      }
      for (int64_t k = 0; k < call.k; ++k)
        sum += a[row * call.k + k] * b[(batch * call.k + k) * call.n + n];
      store_as(call.c_dtype, const_cast<void*>(call.c.data), at, sum);
    }
  }
}

}  // namespace fusegrad::testing
