#include <cfloat>
#include <cmath>

#include "core/cuda/run.h"
#include "ops/linear_cross_entropy/hopper/tiling.h"

namespace fusegrad::cross_entropy::hopper {
namespace {

constexpr int kWarps = 8;

using Four = cuda::Run<float, 4>;

// One row of a cut tile, in each of its pieces.
class CutRow {
 public:
  FUSEGRAD_DEVICE CutRow(const Results& pieces, int first, int apart, int cuts, bool is_softmax)
      : pieces_(pieces), first_(first), apart_(apart), cuts_(cuts), is_softmax_(is_softmax) {
    if (pieces.of_rows == nullptr) return;
    if (is_softmax) {
      for (int cut = 0; cut < cuts; ++cut) peak_ = fmaxf(peak_, value_of(cut));
    }
    for (int cut = 0; cut < cuts; ++cut) total_ += is_softmax ? weight_of(cut) : value_of(cut);
  }

  [[nodiscard]] FUSEGRAD_DEVICE float value() const {
    return is_softmax_ ? peak_ + logf(total_) : total_;
  }

  FUSEGRAD_DEVICE void sum_from(int column, float (&sums)[4]) const {
    const auto* from = static_cast<const float*>(pieces_.sums) + column;
    FUSEGRAD_UNROLL_BY(4)
    for (int cut = 0; cut < cuts_; ++cut) {
      const auto terms = Four::load(from + (first_ + cut * apart_) * pieces_.stride);
      const float share = is_softmax_ && total_ != 0 ? weight_of(cut) / total_ : 1;
      for (int i = 0; i < 4; ++i) sums[i] = std::fma(share, terms[i], sums[i]);
    }
  }

 private:
  [[nodiscard]] FUSEGRAD_DEVICE float value_of(int cut) const {
    return pieces_.of_rows[first_ + cut * apart_];
  }
  [[nodiscard]] FUSEGRAD_DEVICE float weight_of(int cut) const {
    return expf(value_of(cut) - peak_);
  }

  const Results& pieces_;
  int first_;
  int apart_;
  int cuts_;
  bool is_softmax_;
  float peak_ = -FLT_MAX;
  float total_ = 0;
};

// A warp for each row of the most tiles that may be cut.
FUSEGRAD_KERNEL(kWarps* kWarpSize)
merge_kernel(FUSEGRAD_CONSTANT Tiling tiling, FUSEGRAD_CONSTANT Results pieces,
             FUSEGRAD_CONSTANT Results results, Merging merging) {
  cuda::await_earlier_kernels();
  const Shares shares(tiling);
  const int first = static_cast<int>(cuda::block_index()) * kWarps + cuda::thread_y();
  if (first / tiling.tile_rows >= shares.cut_tiles()) return;
  const Task task = shares.task(shares.whole_tiles() + first / tiling.tile_rows);
  const int row = task.first_row + first % tiling.tile_rows;
  if (row >= shares.rows()) return;

  const CutRow cut(pieces, first, shares.cut_tiles() * tiling.tile_rows, shares.cuts(),
                   merging == Merging::kSoftmax);
  if (results.of_rows != nullptr && cuda::thread_x() == 0) results.of_rows[row] = cut.value();
  if (results.sums == nullptr) return;
  const int columns = lesser(tiling.tile_columns, tiling.columns - task.first_column);
  const bool is_in_fours = results.dtype == DType::kFloat32 &&
                           (columns | results.stride) % 4 == 0 &&
                           reinterpret_cast<uintptr_t>(results.sums) % sizeof(Four) == 0;
  for (int column = 4 * cuda::thread_x(); column < columns; column += 4 * kWarpSize) {
    float sums[4]{};
    cut.sum_from(column, sums);
    const int64_t place = row * results.stride + task.first_column + column;
    if (is_in_fours) {
      auto* to = static_cast<float*>(results.sums) + place;
      const auto before = merging == Merging::kAddedSum ? Four::load(to) : Four{};
      for (int i = 0; i < 4; ++i) sums[i] += before[i];
      Four::rounded(sums).store(to);
      continue;
    }
    FUSEGRAD_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (column + i < columns) store_as(results.dtype, results.sums, place + i, sums[i]);
    }
  }
}

}  // namespace

Results pieces_for(Workspace& workspace, const Tiling& tiling, const Results& results) {
  const int64_t bytes = tiling.most_pieces() * tiling.tile_rows * int64_t{sizeof(float)};
  const auto like = [&](const void* result, int columns) {
    return result == nullptr || bytes == 0 ? nullptr : workspace.allocate(bytes * columns);
  };
  return {like(results.sums, tiling.tile_columns), DType::kFloat32, tiling.tile_columns,
          static_cast<float*>(like(results.of_rows, 1))};
}

void merge(const Context& context, const Tiling& tiling, const Results& pieces,
           const Results& results, Merging merging) {
  const auto tiles = lesser<int64_t>(tiling.workers - 1, tiling.most_pieces() / 2);
  cuda::launch(context, cuda::handle_of<&merge_kernel>(),
               {tiles * tiling.tile_rows / kWarps, kWarpSize, kWarps}, tiling, pieces, results,
               merging);
}

}  // namespace fusegrad::cross_entropy::hopper
