// Which arguments of a call share memory.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "fusegrad/tensor.h"

namespace fusegrad {

enum class Overlap : uint8_t {
  kNone,
  // The two views' elements, in row-major order, are at the same addresses.
  kExact,
  // Anything else, including views that interleave too finely to be told apart.
  kPartial,
};

Overlap overlap(const TensorView& a, const TensorView& b);

// Whether two indices reach one address. The answer is exact.
bool overlaps_itself(const TensorView& view);

// Sorts a call's arguments into groups that share memory, directly or through one another.
class AliasGroups {
 public:
  enum class Use : uint8_t {
    // Each element is read only by the thread that writes the same element of the outputs, and
    // never after that write.
    kReadInStep,
    kRead,
    kWrite,
  };

  struct Verdict {
    // Whether a kernel may write the argument directly.
    bool direct = true;
    // The names of the earlier arguments in its group.
    std::string aliases;
  };

  // Room for any operator's arguments, since growing would cost each call several allocations.
  AliasGroups() { arguments_.reserve(16); }

  // Inputs must be added before outputs, and a view must outlive this object.
  Verdict add(const char* name, const TensorView& view, Use use);

 private:
  struct Argument {
    const char* name;
    const TensorView* view;
    Use use;
  };

  std::vector<Argument> arguments_;
};

}  // namespace fusegrad
