#include <tuple>

#include "call.h"
#include "fusegrad/hstu_attention.h"
#include "gemm.h"

namespace fusegrad::bindings {
namespace {

using Length = std::optional<int64_t>;
using Scale = std::optional<double>;

// Both operators' arguments, in their order.
struct Arguments {
  const Tensor& q;
  const Tensor& k;
  const Tensor& v;
  const OptionalTensor& offsets;
  Length max_length;
  double alpha;
  Scale scale;
  bool causal;
  const OptionalTensor& targets;
  int64_t window;
  int64_t context;
  const OptionalTensor& mask;
  const OptionalTensor& bias;
  const OptionalTensor& position_bias;
  const OptionalTensor& time_bias;
  const OptionalTensor& time_edges;
  const OptionalTensor& times;
  const OptionalTensor& query_times;
  bool clamp_gaps;

  [[nodiscard]] HstuAttention described(const TorchCall& call) const {
    HstuAttention op{call.view("q", q),
                     call.view("k", k),
                     call.view("v", v),
                     call.view("offsets", offsets),
                     max_length,
                     alpha,
                     scale,
                     causal,
                     call.view("targets", targets),
                     window,
                     context,
                     call.view_of_bools("mask", mask),
                     call.view("bias", bias),
                     call.view("position_bias", position_bias),
                     call.view("time_bias", time_bias),
                     call.view("time_edges", time_edges),
                     call.view("times", times),
                     call.view("query_times", query_times),
                     clamp_gaps};
    op.allows_tf32 = uses_tf32(call.context(), op.q.dtype);
    return op;
  }
};

Tensor hstu_attention_forward(const Tensor& q, const Tensor& k, const Tensor& v,
                              const OptionalTensor& offsets, Length max_length, double alpha,
                              Scale scale, bool causal, const OptionalTensor& targets,
                              int64_t window, int64_t context, const OptionalTensor& mask,
                              const OptionalTensor& bias, const OptionalTensor& position_bias,
                              const OptionalTensor& time_bias, const OptionalTensor& time_edges,
                              const OptionalTensor& times, const OptionalTensor& query_times,
                              bool clamp_gaps) {
  const TorchCall call("hstu_attention", q);
  const HstuAttention op =
      Arguments{q,         k,          v,      offsets,     max_length, alpha, scale,
                causal,    targets,    window, context,     mask,       bias,  position_bias,
                time_bias, time_edges, times,  query_times, clamp_gaps}
          .described(call);
  const Output out = call.output(infer(op));
  forward(call.context(), op, out.view);
  return out.tensor;
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor> hstu_attention_backward(
    const Tensor& d_out, const Tensor& q, const Tensor& k, const Tensor& v,
    const OptionalTensor& offsets, Length max_length, double alpha, Scale scale, bool causal,
    const OptionalTensor& targets, int64_t window, int64_t context, const OptionalTensor& mask,
    const OptionalTensor& bias, const OptionalTensor& position_bias,
    const OptionalTensor& time_bias, const OptionalTensor& time_edges, const OptionalTensor& times,
    const OptionalTensor& query_times, bool clamp_gaps, int64_t wanted) {
  const TorchCall call("hstu_attention", q);
  const HstuAttention op =
      Arguments{q,         k,          v,      offsets,     max_length, alpha, scale,
                causal,    targets,    window, context,     mask,       bias,  position_bias,
                time_bias, time_edges, times,  query_times, clamp_gaps}
          .described(call);
  const auto of_bias = [&](int index, const OptionalView& given) {
    return call.parameter_gradient(wants(wanted, index), given, op.q.dtype, true);
  };
  const auto d_q = call.output_if(wants(wanted, 0), op.q);
  const auto d_k = call.output_if(wants(wanted, 1), op.k);
  const auto d_v = call.output_if(wants(wanted, 2), op.v);
  const auto d_bias = of_bias(3, op.bias);
  const auto d_position = of_bias(4, op.position_bias);
  const auto d_time = of_bias(5, op.time_bias);
  backward(call.context(), op, call.view("d_out", d_out),
           {d_q.view, d_k.view, d_v.view, d_bias.view, d_position.view, d_time.view});
  return {d_q.tensor, d_k.tensor, d_v.tensor, d_bias.tensor, d_position.tensor, d_time.tensor};
}

}  // namespace

FUSEGRAD_REGISTER(hstu_attention_forward)
FUSEGRAD_REGISTER(hstu_attention_backward)

}  // namespace fusegrad::bindings
