#include "core/copy.h"
#include "core/staging.h"
#include "fusegrad/dropout_mask.h"
#include "row/dropout.h"
#include "row/engine.h"

namespace fusegrad {
namespace {

constexpr Check kCheck{"dropout_mask"};
constexpr int64_t kMostBits = int64_t{1} << 62;

void draw(const Context& context, const row::Dropout& dropout, int64_t rows, int64_t width) {
  if constexpr (kCudaBuilt) {
    if (context.device == Device::kCuda) return row::gpu::draw_mask(context, dropout, rows);
  }
  const Isa isa = chosen_isa();
  row::cpu::draw_mask(context, isa, dropout, rows, width);
}

}  // namespace

TensorSpec dropout_mask_spec(int64_t rows, int64_t width, double dropout_ratio) {
  kCheck(rows >= 0 && width >= 0, "rows and width must not be negative, but are ", rows, " and ",
         width);
  kCheck.dropout_ratio(dropout_ratio);
  if (dropout_ratio == 0) return {DType::kUInt8, {1}};
  kCheck(width <= kMostBits / greater<int64_t>(rows, 1),
         "rows times width must be at most 2^62, but they are ", rows, " and ", width);
  return {DType::kUInt8, {rows * ceil_div<int64_t>(width, 8)}};
}

void dropout_mask(const Context& context, int64_t rows, int64_t width, double dropout_ratio,
                  Seed seed, const OutputView& mask) {
  kCheck.matches("mask", mask, dropout_mask_spec(rows, width, dropout_ratio));
  Staging staging(kCheck, context);
  void* data = staging.write_contiguous("mask", mask);
  if (dropout_ratio == 0) {
    fill_zero(context, data, 1);
  } else {
    draw(context, row::make_dropout(dropout_ratio, seed, data, width), rows, width);
  }
  staging.deliver();
}

}  // namespace fusegrad
