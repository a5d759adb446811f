// The threading of the bags' CPU passes, and the parts that need no SIMD.
#include <algorithm>
#include <atomic>

#include "core/choices.h"
#include "ops/embedding_bag/call.h"

namespace fusegrad::bags::cpu {
namespace {

// Calls `run(span)` for parts of [0, count), whose items read about `rows` rows of `width` each.
template <class Run>
void for_each_span(const Context& context, int64_t count, int64_t rows, int64_t width, Run run) {
  constexpr int64_t kTaskElements = 65536;
  // A row costs at least a cache line.
  const int64_t elements = std::max<int64_t>(rows, 1) * std::max<int64_t>(width, 16);
  for_each_range(context, count, ceil_div(kTaskElements, elements),
                 [&](int64_t begin, int64_t end) {
                   run(Span{begin, end});
                 });
}

[[noreturn]] void refuse_first_bad_id(const Ids& ids) {
  int64_t position = 0;
  while (position + 1 < ids.count && !is_bad(ids, ids[position])) ++position;
  kCheck.fail_as_index("indices must be in [0, ", ids.limit, "), but holds ", ids[position]);
}

// Sums of sums, so that float64 too keeps its accuracy in a long bag.
template <class Part>
Part merged(const Pool& pass, Span slots, int64_t column) {
  constexpr int64_t kMostInTurn = 16;
  Part part;
  if (slots.size() <= kMostInTurn) {
    for (int64_t slot = slots.begin; slot < slots.end; ++slot) part.take({pass, slot, column});
    return part;
  }
  const int64_t middle = slots.begin + slots.size() / 2;
  part = merged<Part>(pass, {slots.begin, middle}, column);
  part.take(merged<Part>(pass, {middle, slots.end}, column));
  return part;
}

template <class Part>
void merge_bags_that_start_in(const Pool& pass, Span slots) {
  for (int64_t slot = slots.begin; slot < slots.end; ++slot) {
    const int64_t bag = pass.slots.bags[slot];
    if (bag == kNone) continue;
    const Span own = pass.slots.within(pass.bags.at(bag));
    for (int64_t column = 0; slot == own.begin && column < pass.width; column += kMergedColumns) {
      merged<Part>(pass, own, column).finish(pass, bag, column);
    }
  }
}

}  // namespace

void run(const Context& context, const Pool& pass) {
  const int64_t stride = int64_t{1} << pass.slots.stride_bits;
  const int64_t mean_length = std::min(pass.bags.positions / pass.bags.count, 2 * stride);
  with_isa(chosen_isa(), [&](auto isa) {
    std::atomic<bool> has_bad_id = false;
    for_each_span(context, pass.bags.count, mean_length, pass.width, [&](Span bags) {
      if (!pool_bags<isa>(pass, bags)) has_bad_id = true;
    });
    if (has_bad_id) refuse_first_bad_id(pass.ids);
    for_each_span(context, pass.slots.count, stride, pass.width,
                  [&](Span slots) { pool_pieces<isa>(pass, slots); });
  });
  for_each_span(context, pass.slots.count, 1, pass.width, [&](Span slots) {
    with_merged_type(pass,
                     [&](auto part) { merge_bags_that_start_in<decltype(part)>(pass, slots); });
  });
}

void run(const Context& context, const ListMembers& pass) {
  constexpr int64_t kPositionsPerTask = 32768;
  for_each_range(context, pass.ids.count, kPositionsPerTask, [&](int64_t begin, int64_t end) {
    for_each_member(pass.bags, {begin, end},
                    [pass](int64_t position, int64_t bag) { pass.list(position, bag); });
  });
}

void run(const Context& context, const Dots& pass) {
  with_isa(chosen_isa(), [&](auto isa) {
    for_each_span(context, pass.ids.count, 1, pass.width,
                  [&](Span positions) { take_dots<isa>(pass, positions); });
  });
}

}  // namespace fusegrad::bags::cpu
