#include "fusegrad/dims.h"

#include <gtest/gtest.h>

#include <random>

namespace fusegrad {
namespace {

TEST(Dims, BehavesAsAVectorOnAndOffTheHeap) {
  std::mt19937 draw(1);
  Dims dims;
  std::vector<int64_t> twin;
  for (int step = 0; step < 2000; ++step) {
    const size_t place = draw() % (twin.size() + 1);
    if (step % 3 == 0) {
      const size_t count = draw() % 12;
      dims.resize(count, step);
      twin.resize(count, step);
    } else {
      dims.insert(dims.begin() + place, step);
      twin.insert(twin.begin() + static_cast<ptrdiff_t>(place), step);
    }
    ASSERT_EQ(std::vector<int64_t>(dims), twin);
    ASSERT_EQ(dims, Dims(twin));
  }
}

}  // namespace
}  // namespace fusegrad
