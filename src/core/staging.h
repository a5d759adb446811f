// Hands a kernel its arguments, through temporaries where their layout or an overlap requires.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "core/check.h"
#include "core/overlap.h"
#include "core/workspace.h"
#include "fusegrad/context.h"
#include "fusegrad/tensor.h"

namespace fusegrad {

// Inputs must be staged before outputs, and every view must outlive this object.
class Staging {
 public:
  using Use = AliasGroups::Use;

  Staging(Check check, const Context& context);

  // The input's own memory if its layout is `usable`, otherwise a contiguous copy.
  const void* read(const char* name, const TensorView& view, bool usable, Use use = Use::kRead);
  const void* read_contiguous(const char* name, const TensorView& view);
  // Always a contiguous copy, so `view` need not outlive this object.
  const void* gather(const char* name, const TensorView& view);

  // The output's own memory if its layout is `usable` and writing there disturbs no input,
  // otherwise a contiguous temporary that `deliver` copies to it.
  void* write(const char* name, const OutputView& view, bool usable);
  void* write_contiguous(const char* name, const OutputView& view);
  void deliver();

  void* allocate(int64_t bytes) { return workspace_.allocate(bytes); }

  // Prints a line for FUSEGRAD_DEBUG_PLAN, with which arguments were copied or written in place.
  void report(const std::string& problem, const std::string& plan) const;

 private:
  Check check_;
  const Context& context_;
  Workspace workspace_;
  AliasGroups aliases_;
  std::vector<std::pair<const char*, const OutputView*>> outputs_;
  std::vector<std::pair<const OutputView*, const void*>> undelivered_;
  std::string notes_;
};

}  // namespace fusegrad
