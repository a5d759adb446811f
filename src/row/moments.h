// The mean and the spread of some values, shared by the CPU and CUDA engines.
//
// A mean is held as a pivot near it plus a small offset. Subtracting the pivot is exact for the
// values near it, so accuracy does not depend on how far a row lies from zero.
//
// Values whose sums overflow are summed again, shrunk by a power of two. Ordinary values pay only
// for the test.
#pragma once

#include <limits>

#include "core/compiler.h"
#include "core/floats.h"

namespace fusegrad::row {

// Where distances are measured from, and in what unit.
template <class T>
struct Frame {
  // Already multiplied by `scale`.
  T pivot = 0;
  // 1 or kShrink.
  T scale = 1;

  template <class Value>
  [[nodiscard]] FUSEGRAD_INLINE Value distance(const Value& value) const {
    if constexpr (sizeof(Value) == sizeof(T)) {
      return value * scale - pivot;
    } else {
      return fma(value, scale, -pivot);
    }
  }

  [[nodiscard]] FUSEGRAD_INLINE T unscaled(T value) const {
    return scale == 1 ? value : value * (1 / kShrink<T>);
  }
};

// Of some values' distances from a pivot.
template <class T>
struct Sums {
  T distances = 0;
  T squares = 0;
};

// For a thread that sums on its own.
struct Alone {
  FUSEGRAD_INLINE bool operator()(bool wanted) const { return wanted; }
};

// The offset and the squares are in the frame's unit.
template <class T>
struct Moments {
  T count = 0;
  Frame<T> frame;
  T offset = 0;
  // The sum of squared distances from the mean.
  T squares = 0;

  // `sums_in(frame, step)` gives the Sums of the values' distances in `frame`. It is called again,
  // in a better frame, if they overflow or if the pivot is further from the mean than the values
  // are. `step` leads to those distances from the last call's, or at first from the values. Threads
  // that sum together must all repeat if one does, which `any(wanted)` tells them.
  template <class SumsIn, class Any = Alone>
  static FUSEGRAD_INLINE Moments around(T pivot, T count, T inverse_count, bool centered,
                                        SumsIn sums_in, Any any = {}) {
    // No finite value's distance from a pivot below this overflows.
    constexpr T kLargestPivot = kLargest<T> * std::numeric_limits<T>::epsilon() / 8;
    Moments found{count, {magnitude(pivot) < kLargestPivot ? pivot : 0}};
    bool is_sound = found.take(sums_in(found.frame, found.frame), inverse_count, centered);
    if (!any(!is_sound)) [[likely]] {
      return found;
    }
    // One repeat shrinks the values, and two bring the pivot to the float nearest their mean.
    int repeats = 3;
    do {
      const Frame<T> step = is_sound ? Frame<T>{} : found.improve_frame();
      is_sound = found.take(sums_in(found.frame, step), inverse_count, centered);
    } while (--repeats > 0 && any(!is_sound));
    found.squares = found.squares < 0 ? 0 : found.squares;
    return found;
  }

  [[nodiscard]] FUSEGRAD_INLINE T mean() const { return frame.unscaled(frame.pivot + offset); }

  [[nodiscard]] FUSEGRAD_INLINE Moments rescaled(T scale) const {
    if (scale == frame.scale) [[likely]] {
      return *this;
    }
    const T ratio = scale / frame.scale;
    return {count, {frame.pivot * ratio, scale}, offset * ratio, squares * ratio * ratio};
  }

  template <class Other>
  [[nodiscard]] FUSEGRAD_INLINE Moments<Other> as() const {
    if constexpr (sizeof(Other) > sizeof(T)) {
      return Moments<Other>{count, {frame.pivot, frame.scale}, offset, squares}.rescaled(1);
    } else {
      const bool overflows = sizeof(Other) < sizeof(T) && squares > kLargest<Other>;
      const Moments from = overflows ? rescaled(kShrink<Other>) : *this;
      const auto pivot = static_cast<Other>(from.frame.pivot + from.offset);
      return {static_cast<Other>(count),
              {pivot, static_cast<Other>(from.frame.scale)},
              static_cast<Other>((from.frame.pivot - pivot) + from.offset),
              static_cast<Other>(from.squares)};
    }
  }

  FUSEGRAD_INLINE void merge(const Moments& other) {
    if (other.count == 0) return;
    if (count == 0) {
      *this = other;
      return;
    }
    const Moments both = joined(other);
    if (frame.scale == other.frame.scale && both.squares <= kLargest<T>) [[likely]] {
      *this = both;
    } else {
      *this = rescaled(kShrink<T>).joined(other.rescaled(kShrink<T>));
    }
  }

  // These values' share of the sums around another pivot, of the same scale.
  [[nodiscard]] FUSEGRAD_INLINE Sums<T> sums_around(T pivot) const {
    const T distance = count > 0 ? (frame.pivot - pivot) + offset : 0;
    return {count * distance, squares + count * distance * distance};
  }

  // Returns whether the frame was good enough.
  FUSEGRAD_INLINE bool take(const Sums<T>& sums, T inverse_count, bool centered) {
    offset = centered ? sums.distances * inverse_count : 0;
    squares = centered ? sums.squares - offset * sums.distances : sums.squares;
    return sums.squares <= kLargest<T> && 4 * squares >= sums.squares;
  }

 private:
  // Returns the step from the frame before.
  FUSEGRAD_INLINE Frame<T> improve_frame() {
    const Frame<T> before = frame;
    if (magnitude(squares) <= kLargest<T>) {
      frame.pivot += offset;
      return {frame.pivot - before.pivot};
    }
    if (before.scale != 1) return {};
    frame = {before.pivot * kShrink<T>, kShrink<T>};
    return {0, kShrink<T>};
  }

  // Chan, Golub and LeVeque's pairwise update, for moments of one scale.
  [[nodiscard]] FUSEGRAD_INLINE Moments joined(const Moments& other) const {
    const T distance = (other.frame.pivot - frame.pivot) + (other.offset - offset);
    const T share = other.count / (count + other.count);
    return {count + other.count, frame, offset + distance * share,
            squares + (other.squares + distance * distance * count * share)};
  }
};

}  // namespace fusegrad::row
