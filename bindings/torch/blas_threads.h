// Keeps MKL, if PyTorch has it, to the calling thread.
//
// Inside a parallel region it runs on one thread anyway. But PyTorch tells it the number of
// threads, and it would choose its kernels, and so its roundings, by that.
#pragma once

#include <torch/csrc/stable/ops.h>

// NOLINTNEXTLINE(readability-identifier-naming): in lower case it takes a pointer.
extern "C" [[gnu::weak, gnu::visibility("default")]] int MKL_Set_Num_Threads_Local(int count);

namespace fusegrad::bindings {

class BlasOnOneThread {
 public:
  BlasOnOneThread() {
    // A thread's first such question makes PyTorch set MKL's count, which must not happen later.
    torch::stable::get_num_threads();
    before_ = exchange(1);
  }

  BlasOnOneThread(const BlasOnOneThread&) = delete;
  BlasOnOneThread& operator=(const BlasOnOneThread&) = delete;
  ~BlasOnOneThread() { exchange(before_); }

 private:
  static int exchange(int count) {
    return MKL_Set_Num_Threads_Local == nullptr ? 0 : MKL_Set_Num_Threads_Local(count);
  }

  int before_;
};

}  // namespace fusegrad::bindings
