#include "core/chips.h"

#include <gtest/gtest.h>

namespace fusegrad {
namespace {

TEST(Chips, AreToldApartByWhatTheDeviceReports) {
  EXPECT_EQ(chip_for(90, 3352e3 / 132).name, "h100");
  EXPECT_EQ(chip_for(90, 4814e3 / 132).name, "h200");
  EXPECT_EQ(chip_for(80, 1555e3 / 108).name, "a100");
  const Chip other = chip_for(89, 1008e3 / 128);
  EXPECT_EQ(other.name, "general");
  EXPECT_NEAR(other.memory_rate * 128, 0.87 * 1008e3, 10e3);
  EXPECT_GT(chip_for(87, 0).memory_rate, 0);
}

TEST(Chips, AnImitationLacksWhatTheChipLacks) {
  const GpuProfile real{132, 228 * 1024, 227 * 1024, int64_t{50} << 20, {0, 0, 66}, true, true};
  for (const auto& [name, kibibytes] : {std::pair{"a100", 163}, {"general", 99}}) {
    const auto [chip, gpu] = imitate(name, real);
    EXPECT_EQ(chip.name, name);
    EXPECT_EQ(gpu.shared_bytes_per_block, kibibytes * 1024);
    EXPECT_FALSE(gpu.has_tiles || gpu.starts_kernels_early || gpu.clusters[2] > 0);
  }
  EXPECT_EQ(imitate("a100", {8, 100 * 1024, 99 * 1024}).profile.shared_bytes_per_block, 99 * 1024);
  EXPECT_TRUE(imitate("h200", real).profile.has_tiles);
  EXPECT_THROW(imitate("v100", real), std::invalid_argument);
}

}  // namespace
}  // namespace fusegrad
