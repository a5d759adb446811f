#include "ops/embedding/rank.h"

#include <vector>

#include "core/cpu.h"
#include "core/cuda/download.h"

namespace fusegrad::embedding {
namespace {

constexpr int64_t kMostStretches = 1024;
constexpr int64_t kCpuTile = 32768;

Tally sum_of(const Tally* tallies, int64_t count) {
  Tally sum;
  for (int64_t i = 0; i < count; ++i) sum += tallies[i];
  return sum;
}

// Adds a stretch's terms to `through`, and calls `visit(entry, is_first, through)` after each.
template <class Visit>
Tally walk(const Rank pass, int64_t stretch, Tally through, Visit visit) {
  const int64_t begin = stretch * pass.stretch;
  const int64_t end = lesser(begin + pass.stretch, pass.sorted.present());
  int64_t key = pass.sorted.key(begin - 1, end);
  for (int64_t i = begin; i < end; ++i) {
    const int64_t before = key;
    key = pass.sorted.key(i, end);
    if (key == kNoKey) continue;
    through += {1, key != before ? 1 : 0};
    visit(pass.sorted.entries[i], key != before, through);
  }
  return through;
}

}  // namespace

int64_t stretch_for(Device device, int64_t terms) {
  const int64_t tile = device == Device::kCuda ? gpu::kRankTile : kCpuTile;
  return round_up(ceil_div(terms, kMostStretches), tile);
}

void tally(const Context& context, const Rank& pass) {
  if constexpr (kCudaBuilt) {
    if (context.device == Device::kCuda) return gpu::tally(context, pass);
  }
  for_each_task(context, pass.stretches(), [&](int64_t stretch) {
    pass.tallies[stretch] = walk(pass, stretch, {}, [](int64_t, bool, Tally) {});
  });
}

Tally total_of(const Context& context, const Rank& pass) {
  if constexpr (kCudaBuilt) {
    if (context.device == Device::kCuda) {
      std::vector<Tally> tallies(pass.stretches());
      cuda::download(context, tallies.data(), pass.tallies,
                     pass.stretches() * int64_t{sizeof(Tally)});
      return sum_of(tallies.data(), pass.stretches());
    }
  }
  return sum_of(pass.tallies, pass.stretches());
}

void list_ranks(const Context& context, const Rank& pass) {
  if constexpr (kCudaBuilt) {
    if (context.device == Device::kCuda) return gpu::list_ranks(context, pass);
  }
  for_each_task(context, pass.stretches(), [&](int64_t stretch) {
    walk(pass, stretch, sum_of(pass.tallies, stretch),
         [&](int64_t entry, bool is_first, Tally through) { pass.list(entry, is_first, through); });
  });
  pass.tallies[pass.stretches()] = total_of(context, pass);
}

}  // namespace fusegrad::embedding
