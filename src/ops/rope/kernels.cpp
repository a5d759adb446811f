#include "core/simd.h"
#include "ops/rope/pass.h"

namespace fusegrad::rope {
namespace FUSEGRAD_ISA_NAMESPACE {

template <class In, class Table, class Out>
FUSEGRAD_INLINE void turn_head(const Pass& pass, const In* in, const Table* cos, const Table* sin,
                               Out* out) {
  using Value = Pack<Wide<In>>;
  const int64_t half = pass.half;
  const int64_t low_sin = pass.transposed ? half : 0;
  const Value sign = pass.transposed ? -1.0F : 1.0F;
  for_each_vector<Value::kLanes>(
      0, half, [&](int64_t at, int count) __attribute__((always_inline)) {
        const auto load = [&]<class T>(const T* from) __attribute__((always_inline)) {
          return Stored<T>::load(from + at, count).widen();
        };
        const auto [low, high] =
            turn<Value>({load(in), load(in + half)}, {load(cos), load(cos + half)},
                        {load(sin + low_sin), load(sin + half - low_sin)}, sign);
        Stored<Out>::narrow(low).store(out + at, count);
        Stored<Out>::narrow(high).store(out + half + at, count);
      });
  for_each_vector<Value::kLanes>(2 * half, pass.channels, [&](int64_t at, int count) {
    Stored<Out>::narrow(Stored<In>::load(in + at, count).widen()).store(out + at, count);
  });
}

// Follows the input's order in memory. The tables of a task's few positions stay in the cache.
template <class In, class Table, class Out>
void turn_positions(const Pass pass, int64_t batch, int64_t begin, int64_t end) {
  for (const Heads& heads : pass.heads) {
    const int64_t together = heads.in.head_stride < heads.in.position_stride ? 1 : end - begin;
    for (int64_t first = begin; first < end; first += together) {
      for (int64_t head = 0; head < heads.count; ++head) {
        for (int64_t position = first; position < first + together; ++position) {
          turn_head(pass, heads.in.at<In>(batch, head, position),
                    pass.cos.at<Table>(batch, 0, position), pass.sin.at<Table>(batch, 0, position),
                    heads.out.at<Out>(batch, head, position));
        }
      }
    }
  }
}

template <class Real>
void sum_token(const Pass& pass, int64_t table, int64_t position) {
  using Value = Pack<Real>;
  const auto with_type = []([[maybe_unused]] DType dtype, auto visit) {
    if constexpr (sizeof(Real) == 4) {
      if (dtype == DType::kFloat16) return visit(Float16{});
      if (dtype == DType::kBFloat16) return visit(BFloat16{});
    }
    return visit(Real{});
  };
  for_each_vector<Value::kLanes>(0, pass.half, [&](int64_t channel, int count) {
    const auto load = [&](DType dtype, const void* data, int64_t at) {
      return with_type(dtype, [&]<class T>(T /*zero*/) {
        return Stored<T>::load(static_cast<const T*>(data) + at, count).widen();
      });
    };
    const auto store = [&](DType dtype, void* data, int64_t at, Value value) {
      with_type(dtype, [&]<class T>(T /*zero*/) {
        Stored<T>::narrow(value).store(static_cast<T*>(data) + at, count);
      });
    };
    sum_table_gradients<Value>(pass, table, position, channel, load, store);
  });
}

}  // namespace FUSEGRAD_ISA_NAMESPACE

template <Isa kIsa>
void turn_tokens(const Pass& pass, int64_t begin, int64_t end) {
  const auto run = with_types(pass, [](auto in, auto table, auto out) {
    return &FUSEGRAD_ISA_NAMESPACE::turn_positions<decltype(in), decltype(table), decltype(out)>;
  });
  for (int64_t batch = begin / pass.length; batch * pass.length < end; ++batch) {
    const int64_t first = batch * pass.length;
    run(pass, batch, greater<int64_t>(begin - first, 0), lesser(end - first, pass.length));
  }
}

template <Isa kIsa>
void sum_tokens(const Pass& pass, int64_t begin, int64_t end) {
  using FUSEGRAD_ISA_NAMESPACE::sum_token;
  const auto run = pass.table_dtype == DType::kFloat64 ? sum_token<double> : sum_token<float>;
  for (int64_t token = begin; token < end; ++token) {
    run(pass, token / pass.length, token % pass.length);
  }
}

template void turn_tokens<kIsa>(const Pass&, int64_t, int64_t);
template void sum_tokens<kIsa>(const Pass&, int64_t, int64_t);

}  // namespace fusegrad::rope
