#include "core/simd.h"
#include "ops/hstu_layer/pointwise.h"

namespace fusegrad::hstu_layer {
namespace FUSEGRAD_ISA_NAMESPACE {

template <class T>
void run_row(const Pointwise& pass, int64_t row) {
  using Real = Wide<T>;
  using Value = Pack<Real>;
  const bool is_used = pass.is_used(row);
  if (is_used && pass.step == Pointwise::Step::kOnlyClear) return;
  const auto sigmoid = [](Value value) { return Value(1) / (exp(Value(0) - value) + 1); };
  for_each_vector<Value::kLanes>(0, pass.columns, [&](int64_t column, int count) {
    const auto load = [&](const Pointwise::Operand& from) {
      if (from.data == nullptr || !is_used) return Value(0);
      const int64_t at = row * from.stride + column;
      return from.is_wide ? Stored<Real>::load(static_cast<Real*>(from.data) + at, count).widen()
                          : Stored<T>::load(static_cast<T*>(from.data) + at, count).widen();
    };
    const Value value = pass.compute(load(pass.first), load(pass.second), load(pass.bias), sigmoid);
    const auto& [to, stride, is_wide] = pass.result;
    if (is_wide) {
      Stored<Real>::narrow(value).store(static_cast<Real*>(to) + row * stride + column, count);
    } else {
      Stored<T>::narrow(value).store(static_cast<T*>(to) + row * stride + column, count);
    }
  });
}

}  // namespace FUSEGRAD_ISA_NAMESPACE

template <Isa kIsa>
void run_rows(const Pointwise& pass, int64_t begin, int64_t end) {
  with_float_type(pass.dtype, [&](auto zero) {
    for (int64_t row = begin; row < end; ++row) {
      FUSEGRAD_ISA_NAMESPACE::run_row<decltype(zero)>(pass, row);
    }
  });
}

template void run_rows<kIsa>(const Pointwise&, int64_t, int64_t);

}  // namespace fusegrad::hstu_layer
