#include "core/overlap.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <random>
#include <set>

namespace fusegrad {
namespace {

std::array<float, 512> memory;

TensorView view_at(int64_t offset, const Dims& sizes, const Dims& strides) {
  return {&memory[offset], {DType::kFloat32, sizes}, strides};
}

std::vector<const float*> addresses(const TensorView& view) {
  std::vector<const float*> all;
  for (int64_t i = 0; i < view.sizes[0]; ++i) {
    for (int64_t j = 0; j < view.sizes[1]; ++j) {
      all.push_back(static_cast<const float*>(view.data) + i * view.strides[0] +
                    j * view.strides[1]);
    }
  }
  return all;
}

TEST(Overlap, NeverContradictsEnumeration) {
  std::mt19937 generator(3);
  const auto between = [&](int low, int high) {
    return std::uniform_int_distribution<int64_t>(low, high)(generator);
  };
  const auto random_view = [&] {
    return view_at(between(200, 210), {between(0, 4), between(1, 4)},
                   {between(-8, 8), between(-1, 3)});
  };
  for (int trial = 0; trial < 20000; ++trial) {
    const TensorView a = random_view();
    const TensorView b = random_view();
    const auto in_a = addresses(a);
    const auto in_b = addresses(b);
    const std::set distinct(in_a.begin(), in_a.end());
    ASSERT_EQ(overlaps_itself(a), distinct.size() < in_a.size());
    const bool meet =
        std::any_of(in_b.begin(), in_b.end(), [&](auto each) { return distinct.contains(each); });
    const Overlap relation = overlap(a, b);
    ASSERT_TRUE(relation != Overlap::kNone || !meet);
    ASSERT_TRUE(relation != Overlap::kExact || in_a == in_b);
  }
}

TEST(Overlap, TellsColumnSlicesApart) {
  const TensorView left = view_at(0, {4, 8}, {32, 1});
  EXPECT_EQ(overlap(left, view_at(8, {4, 8}, {32, 1})), Overlap::kNone);
  EXPECT_EQ(overlap(left, view_at(7, {4, 8}, {32, 1})), Overlap::kPartial);
  EXPECT_EQ(overlap(left, view_at(0, {2, 2, 8}, {64, 32, 1})), Overlap::kExact);
}

TEST(AliasGroups, AllowAnExactOverlayOfWhatIsReadInStep) {
  const TensorView a = view_at(0, {8}, {1});
  for (const auto use : {AliasGroups::Use::kReadInStep, AliasGroups::Use::kRead}) {
    AliasGroups groups;
    groups.add("a", a, use);
    const auto verdict = groups.add("out", a, AliasGroups::Use::kWrite);
    EXPECT_EQ(verdict.direct, use == AliasGroups::Use::kReadInStep);
    EXPECT_EQ(verdict.aliases, "a");
  }
}

TEST(AliasGroups, FollowAChainOfViews) {
  const std::array views{view_at(12, {8}, {1}), view_at(100, {8}, {1}), view_at(6, {8}, {1}),
                         view_at(0, {8}, {1})};
  AliasGroups groups;
  groups.add("far", views[0], AliasGroups::Use::kReadInStep);
  groups.add("apart", views[1], AliasGroups::Use::kReadInStep);
  groups.add("near", views[2], AliasGroups::Use::kReadInStep);
  const auto verdict = groups.add("out", views[3], AliasGroups::Use::kWrite);
  EXPECT_FALSE(verdict.direct);
  EXPECT_EQ(verdict.aliases, "near, far");
}

}  // namespace
}  // namespace fusegrad
