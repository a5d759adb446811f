// The rotation and its tables' gradients, as both devices' kernels take them.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/cpu.h"
#include "core/floats.h"

namespace fusegrad::rope {

// A tensor with adjacent channels. A table has no heads, and perhaps a batch stride of 0.
struct Strided {
  void* data = nullptr;
  int64_t batch_stride = 0;
  int64_t head_stride = 0;
  int64_t position_stride = 0;

  [[nodiscard]] FUSEGRAD_INLINE int64_t offset(int64_t batch, int64_t head,
                                               int64_t position) const {
    return batch * batch_stride + head * head_stride + position * position_stride;
  }

  template <class T>
  [[nodiscard]] FUSEGRAD_INLINE T* at(int64_t batch, int64_t head, int64_t position) const {
    return static_cast<T*>(data) + offset(batch, head, position);
  }
};

// The queries or the keys, before and after. For the tables' gradients, `out` is its gradient.
struct Heads {
  int64_t count = 0;
  Strided in;
  Strided out;
};

struct Pass {
  DType in_dtype = DType::kFloat32;
  DType table_dtype = DType::kFloat32;
  DType out_dtype = DType::kFloat32;
  bool transposed = false;
  int64_t batch = 0;
  // 1, or one for each sequence.
  int64_t tables = 1;
  int64_t length = 0;
  int64_t channels = 0;
  // Channel i turns with channel i + half.
  int64_t half = 0;
  Heads heads[2];
  // Or their gradients, of which one may be absent.
  Strided cos;
  Strided sin;
};

// Calls `visit` with a zero of the types of the input, the tables and the output.
template <class Visit>
auto with_types(const Pass& pass, Visit visit) {
  const bool has_wide_input = size_of(pass.in_dtype) > 2;
  return with_float_type(has_wide_input ? pass.out_dtype : pass.in_dtype, [&](auto narrow) {
    if constexpr (sizeof(narrow) == 2) {
      if (has_wide_input) return visit(float{}, float{}, narrow);
      if (pass.out_dtype == DType::kFloat32) return visit(narrow, float{}, float{});
      if (pass.table_dtype == DType::kFloat32) return visit(narrow, float{}, narrow);
    }
    return visit(narrow, narrow, narrow);
  });
}

// Of two channels that turn together.
template <class Value>
struct Pair {
  Value low;
  Value high;
};

// The transposed map is the same, with the halves of `sin` exchanged and `sign` -1.
template <class Value>
FUSEGRAD_INLINE Pair<Value> turn(Pair<Value> x, Pair<Value> cos, Pair<Value> sin, Value sign) {
  using std::fma;
  return {fma(x.low, cos.low, x.high * (sin.low * sign * Value(-1))),
          fma(x.high, cos.high, x.low * (sin.high * sign))};
}

// Kahan's sum, whose error does not grow with its length.
template <class Value>
struct Sum {
  Value total = 0;
  Value excess = 0;

  FUSEGRAD_INLINE void operator+=(Value term) {
    const Value step = term - excess;
    const Value next = total + step;
    excess = (next - total) - step;
    total = next;
  }
};

// The tables' gradients at one pair of channels, summed over all that share them in a fixed order.
// `load` takes a dtype, a tensor's data and an index, and `store` a value too.
template <class Value, class Load, class Store>
FUSEGRAD_INLINE void sum_table_gradients(const Pass& pass, int64_t table, int64_t position,
                                         int64_t channel, Load load, Store store) {
  Pair<Sum<Value>> d_cos;
  Pair<Sum<Value>> d_sin;
  const int64_t end = pass.tables == 1 ? pass.batch : table + 1;
  for (int64_t batch = table; batch < end; ++batch) {
    for (const Heads& heads : pass.heads) {
      for (int64_t head = 0; head < heads.count; ++head) {
        const auto pair_of = [&](DType dtype, const Strided& from) {
          const int64_t at = from.offset(batch, head, position) + channel;
          return Pair<Value>{load(dtype, from.data, at), load(dtype, from.data, at + pass.half)};
        };
        const Pair<Value> x = pair_of(pass.in_dtype, heads.in);
        const Pair<Value> d_out = pair_of(pass.out_dtype, heads.out);
        d_cos.low += d_out.low * x.low;
        d_cos.high += d_out.high * x.high;
        d_sin.low += d_out.low * x.high * Value(-1);
        d_sin.high += d_out.high * x.low;
      }
    }
  }
  const auto store_pair = [&](const Strided& to, const Pair<Sum<Value>>& sums) {
    if (to.data == nullptr) return;
    const int64_t at = to.offset(table, 0, position) + channel;
    store(pass.table_dtype, to.data, at, sums.low.total);
    store(pass.table_dtype, to.data, at + pass.half, sums.high.total);
  };
  store_pair(pass.cos, d_cos);
  store_pair(pass.sin, d_sin);
}

// These take the tokens [begin, end), counted sequence by sequence. Built once per instruction set.
template <Isa kIsa>
void turn_tokens(const Pass& pass, int64_t begin, int64_t end);
template <Isa kIsa>
void sum_tokens(const Pass& pass, int64_t begin, int64_t end);

void turn_on_gpu(const Context& context, const Pass& pass);
void sum_on_gpu(const Context& context, const Pass& pass);

}  // namespace fusegrad::rope
