#include "core/philox.h"

#include <array>

#include "fusegrad/dropout_mask.h"
#include "reference_norm.h"
#include "support.h"

namespace fusegrad::testing {
namespace {

using Words = std::array<uint32_t, 4>;

Words words_of(const PhiloxBlock<uint32_t>& block) { return std::to_array(block.words); }

// The known answers that Philox's authors publish with Random123.
TEST(Philox, GivesThePublishedVectors) {
  EXPECT_EQ(words_of(philox(PhiloxBlock<uint32_t>{}, 0)),
            (Words{0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8}));
  EXPECT_EQ(words_of(philox(PhiloxBlock<uint32_t>{{~0U, ~0U, ~0U, ~0U}}, ~uint64_t{0})),
            (Words{0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd}));
  EXPECT_EQ(words_of(philox(PhiloxBlock<uint32_t>{{0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344}},
                            0x299f31d0a4093822)),
            (Words{0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1}));
}

TEST(Philox, RowsAndColumnsDoNotWrapAt32Bits) {
  constexpr uint64_t kFar = uint64_t{1} << 32;
  const Words near = words_of(mask_block<ScalarPhilox, uint64_t>(5, 1, 2));
  EXPECT_NE(words_of(mask_block<ScalarPhilox, uint64_t>(5, kFar + 1, 2)), near);
  EXPECT_NE(words_of(mask_block<ScalarPhilox, uint64_t>(5, 1, kFar + 2)), near);
}

class Mask : public BackendTest {};

TEST_P(Mask, IsTheScalarDrawBitForBit) {
  for (const int64_t width : {0, 1, 9, 24, 64, 203}) {
    for (const double ratio : {0.0, 0.3, 1.0}) {
      const Owned mask(dropout_mask_spec(5, width, ratio));
      dropout_mask(context_, 5, width, ratio, {.value = -77}, mask.view());
      EXPECT_EQ(mask.values(), ReferenceDropout(5, width, ratio, -77).mask)
          << width << ' ' << ratio;
    }
  }
}

FUSEGRAD_RUN_ON_ALL_BACKENDS(Mask);

}  // namespace
}  // namespace fusegrad::testing
