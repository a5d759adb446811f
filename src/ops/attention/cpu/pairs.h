// The pairs of a task's own rows with one tile of walked rows: which are seen, and their bias.
#pragma once

#include "ops/attention/cpu/product.h"

namespace fusegrad::attention::cpu::FUSEGRAD_ISA_NAMESPACE {

template <class Visit>
FUSEGRAD_INLINE void for_each_bit(uint32_t bits, Visit visit) {
  for (; bits != 0; bits &= bits - 1) visit(__builtin_ctz(bits));
}

template <class Real>
class Pairs {
 public:
  Pairs(const Problem& problem, bool owns_keys, const Task& task)
      : problem_(problem), task_(task), owns_keys_(owns_keys) {}

  // Returns whether any is seen.
  bool move_to(const Mask& mask, int first, int count) {
    first_ = first;
    count_ = count;
    uint32_t any = 0;
    for (int w = 0; w < count; ++w) {
      seen_[w] =
          static_cast<uint32_t>(mask.of_any(!owns_keys_, first + w, 1).bits_from(task_.first));
      if (problem_.has_pair_inputs()) {
        for_each_in_row(w, [&](int own, int i, int j) {
          if (problem_.dense_mask_hides(task_.sequence, i, j)) seen_[w] &= ~(1U << own);
          buckets_[w][own] = problem_.bias.bucket(task_.sequence, i, j);
        });
      }
      any |= seen_[w];
    }
    return any != 0;
  }

  [[nodiscard]] uint32_t seen(int w) const { return seen_[w]; }

  void write_bias(int head, Line<Real>* lines) const {
    const Bias bias = problem_.bias;
    for (int w = 0; w < count_; ++w) {
      lines[w] = {};
      for_each_in_row(w, [&](int own, int i, int j) {
        lines[w].of[own] = bias.at<Real>(task_.sequence, head, i, j, buckets_[w][own]);
      });
    }
  }

  void add_to_bias_gradients(int head, const Line<Real>* lines) const {
    const BiasPass& pass = *task_.bias_pass;
    const auto add_to = [&](const Copies& copies, auto place_of) {
      if (copies.data == nullptr) return;
      double* sums = copies.of(pass.division, task_.share);
      for (int w = 0; w < count_; ++w) {
        for_each_in_row(w, [&](int own, int i, int j) {
          sums[place_of(buckets_[w][own], i, j)] += problem_.scale * lines[w].of[own];
        });
      }
    };
    const auto of_dense = [&](int /*bucket*/, int i, int j) {
      return pass.dense_strides.at(task_.sequence.index, head, i, j);
    };
    add_to(pass.dense, of_dense);
    add_to(pass.position, [&](int /*bucket*/, int i, int j) {
      return pass.position.entry(j - i + problem_.bias.middle, head);
    });
    add_to(pass.time,
           [&](int bucket, int /*i*/, int /*j*/) { return pass.time.entry(bucket, head); });
    for (int w = 0; pass.dense_result != nullptr && w < count_; ++w) {
      for_each_in_row(w, [&](int own, int i, int j) {
        store_as(problem_.bias.dense_dtype, pass.dense_result, of_dense(0, i, j),
                 problem_.scale * lines[w].of[own]);
      });
    }
  }

 private:
  // Calls `visit(own row, query, key)` for each pair that is seen.
  template <class Visit>
  FUSEGRAD_INLINE void for_each_in_row(int w, Visit visit) const {
    const int own_first = task_.first;
    const int walked = first_ + w;
    for_each_bit(seen_[w], [&](int own) {
      visit(own, owns_keys_ ? walked : own_first + own, owns_keys_ ? own_first + own : walked);
    });
  }

  const Problem& problem_;
  const Task& task_;
  bool owns_keys_;
  int first_ = 0;
  int count_ = 0;
  uint32_t seen_[kWalkedRows]{};
  int32_t buckets_[kWalkedRows][kOwnRows];
};

}  // namespace fusegrad::attention::cpu::FUSEGRAD_ISA_NAMESPACE
