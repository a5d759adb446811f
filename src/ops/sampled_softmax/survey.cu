// The passes of the loss against shared negatives that look at all queries in one block.
#include "core/cuda/reduce.h"
#include "ops/sampled_softmax/shared.h"

namespace fusegrad::sampled_softmax::gpu {
namespace {

constexpr int kThreads = 1024;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kInFlight = 8;

// Each warp counts a stretch of the queries, and then deals them. The ignored go last, in reverse.
template <class Real>
FUSEGRAD_KERNEL(kThreads)
deal_kernel(FUSEGRAD_CONSTANT Rule rule, int64_t* order) {
  cuda::await_earlier_kernels();
  cuda::admit_next_kernel();
  const int warp = cuda::thread_x() / kWarpSize;
  const int lane = cuda::thread_x() % kWarpSize;
  const int64_t queries = rule.positives.count;
  const int64_t stretch = ceil_div<int64_t>(queries, kThreads) * kWarpSize;
  const int64_t end = lesser((warp + 1) * stretch, queries);
  const auto for_each_vote = [&](auto visit) {
    for (int64_t first = warp * stretch; first < end; first += kInFlight * kWarpSize) {
      bool counts[kInFlight];
      FUSEGRAD_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int64_t query = first + i * kWarpSize + lane;
        counts[i] = !rule.ignores<Real>(lesser(query, end - 1)) & (query < end);
      }
      FUSEGRAD_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        visit(first + i * kWarpSize + lane, cuda::ballot(counts[i]));
      }
    }
  };
  int64_t counted = 0;
  for_each_vote([&](int64_t /*query*/, uint32_t votes) { counted += cuda::count_bits(votes); });
  auto* of_warps = reinterpret_cast<int64_t*>(cuda::shared_memory());
  if (lane == 0) of_warps[warp] = counted;
  cuda::sync_block();
  counted = 0;
  for (int earlier = 0; earlier < warp; ++earlier) counted += of_warps[earlier];
  for_each_vote([&](int64_t query, uint32_t votes) {
    const int64_t before = counted + cuda::count_bits(votes & ((1U << lane) - 1));
    const int64_t slot = (votes >> lane & 1) != 0 ? before : queries - 1 - (query - before);
    if (query < end) order[slot] = query;
    counted += cuda::count_bits(votes);
  });
  if (cuda::thread_x() == kThreads - 1) order[queries] = counted;
}

FUSEGRAD_KERNEL(kThreads)
unit_kernel(FUSEGRAD_CONSTANT SharedPass pass, float* unit) {
  cuda::await_earlier_kernels();
  cuda::admit_next_kernel();
  float steepest = 0;
  FUSEGRAD_UNROLL_BY(4)
  for (int64_t i = cuda::thread_x(); i < pass.product.rule.positives.count; i += kThreads) {
    // An ignored query gives 0 or NaN, and neither is greater.
    const float slope = pass.d_loss.at<float>(i) * pass.summary<float>(i).top_slope;
    steepest = greater(steepest, magnitude(slope));
  }
  steepest = cuda::reduce_across(steepest, [](float a, float b) { return greater(a, b); });
  // A negative's scale is under 2, which keeps the slopes under 2^15.
  if (cuda::thread_x() == 0) *unit = greater(steepest * 0x1p-14F, 0x1p-126F);
}

}  // namespace

void deal_queries(const Context& context, DType wide, const Rule& rule, int64_t* order) {
  const cuda::Kernel kernel = wide == DType::kFloat64 ? cuda::handle_of<&deal_kernel<double>>()
                                                      : cuda::handle_of<&deal_kernel<float>>();
  cuda::launch(context, kernel, {1, kThreads, 1, kWarps * 8}, rule, order);
}

void choose_unit(const Context& context, const SharedPass& pass, float* unit) {
  cuda::launch(context, cuda::handle_of<&unit_kernel>(), {1, kThreads, 1, kWarps * 4}, pass, unit);
}

}  // namespace fusegrad::sampled_softmax::gpu
