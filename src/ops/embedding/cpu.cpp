// The CPU passes that need no SIMD, and the threading of those that do.
#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "core/choices.h"
#include "core/copy.h"
#include "ops/embedding/passes.h"

namespace fusegrad::embedding::cpu {
namespace {

constexpr int64_t kTaskElements = 65536;

// Calls `run(begin, end)` for pieces of [0, count), whose items have `elements` each.
template <class Run>
void for_each_piece(const Context& context, int64_t count, int64_t elements, Run run) {
  for_each_range(context, count, ceil_div(kTaskElements, std::max<int64_t>(elements, 4)), run);
}

template <class Pass>
void run_in_simd(const Context& context, DType dtype, const Pass& pass, int64_t count,
                 int64_t elements) {
  with_isa(chosen_isa(), [&](auto isa) {
    for_each_piece(context, count, elements,
                   [&](int64_t begin, int64_t end) { run_range<isa>(dtype, pass, begin, end); });
  });
}

template <class T>
void look_up(const Lookup pass, int64_t begin, int64_t end) {
  constexpr int64_t kShortestCopied = 8;
  T* out = static_cast<T*>(pass.out) + begin * pass.width;
  for (int64_t i = begin; i < end; ++i, out += pass.width) {
    const T* row = pass.table.at<T>(pass.ids[i]);
    if (pass.column_stride == 1 && pass.width >= kShortestCopied) {
      std::memcpy(out, row, pass.width * sizeof(T));
    } else {
      for (int64_t j = 0; j < pass.width; ++j) out[j] = row[j * pass.column_stride];
    }
  }
}

// Calls `visit(entry, count)` for a tile's entries in order, with the count of the entry's bin.
template <class Visit>
void for_each_entry(const Sort sort, int digit, int64_t tile, Visit visit) {
  int64_t* counts = sort.counts + tile * sort.bins();
  const int64_t* input = sort.output_of(digit - 1);
  const int64_t end = std::min((tile + 1) * Sort::kCpuTile, sort.count_before(digit));
  for (int64_t i = tile * Sort::kCpuTile; i < end; ++i) {
    const int64_t below = digit == 0 && sort.labels != nullptr ? sort.labels[i] : i;
    const int64_t entry = digit == 0 ? sort.ids[i] << sort.key_shift | below : input[i];
    if (entry >= 0) visit(entry, counts[sort.bin_of(entry, digit)]);
  }
}

template <class T>
void sum_block(const SumPrivately pass, int64_t block) {
  const int64_t cells = pass.ids.limit * pass.width;
  // Two tables take turns, so that equal ids do not wait for one another's sums.
  std::vector<double> sums(2 * cells);
  const int64_t end = std::min((block + 1) * pass.ids_per_block, pass.ids.count);
  const auto add_all = [&](auto width) {
    for (int64_t i = block * pass.ids_per_block; i < end; ++i) {
      double* row = sums.data() + (i & 1) * cells + pass.ids[i] * width;
      for (int j = 0; j < width; ++j) row[j] += widen(pass.grad.at<T>(i)[j]);
    }
  };
  if (pass.width == 1) {
    add_all(std::integral_constant<int, 1>{});
  } else {
    add_all(pass.width);
  }
  auto* partials = static_cast<Wide<T>*>(pass.partials) + block * cells;
  for (int64_t i = 0; i < cells; ++i) partials[i] = static_cast<Wide<T>>(sums[i] + sums[cells + i]);
  if (pass.skipped_id != kNoKey)
    std::fill_n(partials + pass.skipped_id * pass.width, pass.width, 0);
}

}  // namespace

void run(const Context& context, DType dtype, const Lookup& pass) {
  for_each_piece(context, pass.ids.count, pass.width, [&](int64_t begin, int64_t end) {
    with_unit_type(size_of(dtype), [&](auto unit) { look_up<decltype(unit)>(pass, begin, end); });
  });
}

void run(const Context& context, DType /*dtype*/, const ClearUnwritten& pass) {
  const Results& results = pass.results;
  for_each_piece(context, pass.rows, results.row_bytes / 4, [&](int64_t begin, int64_t end) {
    const uint8_t* const last = results.written + end;
    for (const uint8_t* from = results.written + begin; from < last;) {
      const uint8_t* to = std::find(from, last, 1);
      std::memset(static_cast<char*>(results.data) + (from - results.written) * results.row_bytes,
                  0, (to - from) * results.row_bytes);
      from = std::find(to, last, 0);
    }
  });
}

void run(const Context& context, DType /*dtype*/, const Sort& pass) {
  fill_zero(context, pass.cleared, pass.cleared_bytes);
  const auto tiles = ceil_div<int64_t>(pass.ids.count, Sort::kCpuTile);
  for (int digit = 0; digit < pass.digits; ++digit) {
    for_each_task(context, tiles, [&](int64_t tile) {
      std::fill_n(pass.counts + tile * pass.bins(), pass.bins(), 0);
      for_each_entry(pass, digit, tile, [](int64_t /*entry*/, int64_t& count) { ++count; });
    });
    int64_t start = 0;
    for (int bin = 0; bin < pass.bins(); ++bin) {
      for (int64_t tile = 0; tile < tiles; ++tile) {
        const int64_t count = std::exchange(pass.counts[tile * pass.bins() + bin], start);
        start += count;
      }
    }
    if (pass.kept != nullptr) *pass.kept = start;
    int64_t* output = pass.output_of(digit);
    for_each_task(context, tiles, [&](int64_t tile) {
      for_each_entry(pass, digit, tile,
                     [=](int64_t entry, int64_t& next) { output[next++] = entry; });
    });
  }
}

void run(const Context& context, DType dtype, const SumPrivately& pass) {
  for_each_task(context, pass.blocks(), [&](int64_t block) {
    with_float_type(dtype, [&](auto zero) { sum_block<decltype(zero)>(pass, block); });
  });
}

void run(const Context& context, DType dtype, const SumRuns& pass) {
  run_in_simd(context, dtype, pass, pass.chunks(), pass.chunk * pass.width);
}

void run(const Context& context, DType dtype, const Dot& pass) {
  run_in_simd(context, dtype, pass, pass.ids.count, pass.width);
}

void run(const Context& context, DType dtype, const Unnormalize& pass) {
  run_in_simd(context, dtype, pass, pass.rows, pass.width);
}

void run(const Context& context, DType dtype, const Scale& pass) {
  for_each_piece(context, pass.count, 1, [&](int64_t begin, int64_t end) {
    with_float_type(dtype, [&](auto zero) {
      using T = decltype(zero);
      const auto* values = static_cast<const Wide<T>*>(pass.values);
      const int64_t group = pass.group > 0 ? pass.group : pass.count;
      for (int64_t from = begin, to = 0; from < end; from = to) {
        to = std::min(end, (from / group + 1) * group);
        const Wide<T> factor = static_cast<const Wide<T>*>(pass.factor)[from / group];
        std::transform(values + from, values + to, static_cast<T*>(pass.out) + from,
                       [=](Wide<T> value) { return narrow<T>(value == 0 ? 0 : factor * value); });
      }
    });
  });
}

}  // namespace fusegrad::embedding::cpu
