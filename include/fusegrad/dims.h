// A tensor's sizes or strides.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <iterator>
#include <vector>

namespace fusegrad {

// Converts to and from std::vector<int64_t>. A call copies dozens of them, so short ones stay off
// the heap.
class Dims {
 public:
  using value_type = int64_t;

  Dims() = default;
  explicit Dims(size_t count, int64_t value = 0) { resize(count, value); }
  Dims(std::initializer_list<int64_t> values) : Dims(values.begin(), values.end()) {}
  Dims(const std::vector<int64_t>& values) : Dims(values.begin(), values.end()) {}

  template <std::forward_iterator Iterator>
  Dims(Iterator first, Iterator last) {
    for (; first != last; ++first) push_back(*first);
  }

  operator std::vector<int64_t>() const { return {begin(), end()}; }

  size_t size() const { return many_.empty() ? count_ : many_.size(); }
  bool empty() const { return size() == 0; }

  int64_t* data() { return many_.empty() ? few_.data() : many_.data(); }
  int64_t* begin() { return data(); }
  int64_t* end() { return data() + size(); }
  int64_t& operator[](size_t index) { return data()[index]; }
  int64_t& back() { return end()[-1]; }

  const int64_t* data() const { return many_.empty() ? few_.data() : many_.data(); }
  const int64_t* begin() const { return data(); }
  const int64_t* end() const { return data() + size(); }
  int64_t operator[](size_t index) const { return data()[index]; }
  int64_t back() const { return end()[-1]; }
  auto rbegin() const { return std::reverse_iterator(end()); }
  auto rend() const { return std::reverse_iterator(begin()); }

  void push_back(int64_t value) {
    if (many_.empty() && count_ < few_.size()) {
      few_[count_++] = value;
      return;
    }
    if (many_.empty()) many_.assign(few_.begin(), few_.end());
    many_.push_back(value);
    count_ = 0;
  }

  void insert(const int64_t* place, int64_t value) {
    const ptrdiff_t index = place - begin();
    push_back(value);
    std::rotate(begin() + index, end() - 1, end());
  }

  void resize(size_t count, int64_t value = 0) {
    while (size() < count) push_back(value);
    count_ = std::min(count_, count);
    if (!many_.empty()) many_.resize(count);
  }

  bool operator==(const Dims& other) const {
    return std::equal(begin(), end(), other.begin(), other.end());
  }

 private:
  std::array<int64_t, 6> few_{};
  size_t count_ = 0;
  // Holds all the values, once there have been more than a few.
  std::vector<int64_t> many_;
};

}  // namespace fusegrad
