// A layer norm and its gradient on the CPU, without PyTorch.
#include <fusegrad/layer_norm.h>

#include <cstdio>
#include <vector>

int main() {
  using namespace fusegrad;
  const Context cpu;
  const TensorSpec spec{DType::kFloat32, {2, 4}};
  std::vector<float> x{1, 2, 3, 4, 10, 10, 30, 30};

  // infer checks the arguments, and says what to allocate.
  const LayerNorm op{.input = {x.data(), spec}, .normalized_shape = {4}};
  const auto specs = infer(op);
  std::vector<float> y(specs.y.numel());
  std::vector<float> means(specs.statistics.mean.numel());
  std::vector<float> vars(specs.statistics.var.numel());
  const OutputView mean(means.data(), specs.statistics.mean);
  const OutputView var(vars.data(), specs.statistics.var);
  forward(cpu, op, {.y = {y.data(), specs.y}, .statistics = {mean, var}});

  // The input's gradient overwrites the incoming one.
  std::vector<float> gradient{1, 0, 0, 0, 1, 0, 0, 0};
  const OutputView in_place(gradient.data(), spec);
  backward(cpu, op, in_place, {mean, var}, {.d_input = in_place});

  for (int i = 0; i < 4; ++i) std::printf("y %6.3f   d_x %6.3f\n", y[i], gradient[i]);
}
