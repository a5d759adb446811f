// The CPU engine's loops. A row is read once for its sums and once more, from cache, to finish.
#pragma once

#include <cstdint>

#include "row/cpu/cursor.h"
#include "row/engine.h"
#include "row/math.h"

namespace fusegrad::row::cpu {
namespace FUSEGRAD_ISA_NAMESPACE {

// Sums run over this many columns in the accumulation type, and across chunks in double.
inline constexpr int64_t kChunk = 1024;

// A sum in three parts that take turns, so that an addition need not wait for the one before it.
template <class Real>
class Sum {
 public:
  using Value = Pack<Real>;

  FUSEGRAD_INLINE void add(Value term) { pass_on(next_ + term); }
  FUSEGRAD_INLINE void add_product(Value a, Value b) { pass_on(fma(a, b, next_)); }
  [[nodiscard]] FUSEGRAD_INLINE Real total() const { return (next_ + later_ + last_).total(); }

 private:
  FUSEGRAD_INLINE void pass_on(Value sum) {
    next_ = later_;
    later_ = last_;
    last_ = sum;
  }

  Value next_;
  Value later_;
  Value last_;
};

FUSEGRAD_INLINE Span tile_of(const Norm& norm, const Grid& grid, int64_t row, int64_t group,
                             int tile) {
  const int64_t first = group * norm.width;
  return {row, first + tile * grid.tile_width,
          first + lesser((tile + 1) * grid.tile_width, norm.width)};
}

template <class T, class Program>
FUSEGRAD_INLINE Moments<double> moments_of(const Program& program, const Norm& norm, Span span) {
  using Real = Wide<T>;
  using Value = Pack<Real>;
  Moments<double> moments;
  Vector<Real> sources[kChunk / Value::kLanes];
  for (int64_t begin = span.begin; begin < span.end; begin += kChunk) {
    const Span chunk{span.row, begin, lesser(begin + kChunk, span.end)};
    const auto count = static_cast<Real>(chunk.end - begin);
    const Real inverse_count = 1 / count;

    Sum<Real> sum;
    Vector<Real>* source = sources;
    for_each_vector<T>(norm, chunk, [&](const auto& at) {
      const Value value = program.source(at, program.prepare(at, program.load(at)));
      sum.add(value);
      *source++ = value.lanes;
    });
    const Real pivot = norm.centered ? sum.total() * inverse_count : 0;

    const auto sums_in = [&](Frame<Real> frame, Frame<Real> /*step*/) {
      Sum<Real> distances;
      Sum<Real> squares;
      source = sources;
      for_each_vector<T>(norm, chunk, [&](const auto& at) {
        const Value distance = at.live(frame.distance(Value(*source++)));
        distances.add(distance);
        squares.add_product(distance, distance);
      });
      return Sums<Real>{distances.total(), squares.total()};
    };
    moments.merge(Moments<Real>::around(pivot, count, inverse_count, norm.centered, sums_in)
                      .template as<double>());
  }
  return moments;
}

template <class T, class Program>
FUSEGRAD_INLINE SourceScaling<Wide<T>> conclude(const Program& program, const Norm& norm,
                                                const Task& task, int64_t index,
                                                const Moments<double>& moments) {
  using Real = Wide<T>;
  const Moments<Real> rounded = moments.as<Real>();
  if constexpr (Program::kOwnScaling) {
    return {rounded.frame, program.template scaling<T>(index, rounded)};
  }
  const auto variance =
      record_statistics<Real>(norm, index, task.tile == 0, moments.rescaled(rounded.frame.scale));
  return {rounded.frame,
          Scaling<Real>::around(rounded.offset, static_cast<Real>(1 / square_root(variance)))};
}

// Both kernels copy their arguments, so that the compiler knows no store can change them. They
// inline everything, so that no shared function is compiled for this instruction set.
template <class Program, class T>
__attribute__((flatten)) void forward(const void* erased, const Norm& shared_norm, const Grid& grid,
                                      const Task& task) {
  using Real = Wide<T>;
  const Program program = *static_cast<const Program*>(erased);
  const Norm norm = shared_norm;
  auto* tile_moments = static_cast<Moments<double>*>(grid.tile_sums);
  for (int64_t row = task.row_begin; row < task.row_end; ++row) {
    for (int64_t group = 0; group < norm.groups; ++group) {
      const int64_t index = row * norm.groups + group;
      const Span span = tile_of(norm, grid, row, group, task.tile);
      Moments<double> moments;
      if (grid.phase == Phase::kFinish) {
        for (int i = 0; i < grid.tiles; ++i) moments.merge(tile_moments[index * grid.tiles + i]);
      } else {
        moments = moments_of<T>(program, norm, span);
      }
      if (grid.phase == Phase::kTileSums) {
        tile_moments[index * grid.tiles + task.tile] = moments;
        continue;
      }
      if constexpr (Program::kOnlyMoments) {
        if (task.tile == 0) program.sink.template record<T>(index, moments);
        continue;
      }

      const SourceScaling<Real> scaling = conclude<T>(program, norm, task, index, moments);
      for_each_vector<T>(norm, span, [&](const auto& at) {
        const auto kept = program.prepare(at, program.load(at));
        finish_forward(program, at, kept, scaling.normalize(program.source(at, kept)));
      });
    }
  }
}

template <class T, class Program>
FUSEGRAD_INLINE GradientSums<double> gradient_sums_of(const Program& program, const Norm& norm,
                                                      Span span, Frame<Wide<T>> frame) {
  using Value = Pack<Wide<T>>;
  GradientSums<double> sums;
  for (int64_t begin = span.begin; begin < span.end; begin += kChunk) {
    Value sum_g;
    Value sum_g_times_d;
    Value sum_d;
    for_each_vector<T>(norm, {span.row, begin, lesser(begin + kChunk, span.end)},
                       [&](const auto& at) {
                         const auto loaded = program.load(at);
                         const Value d = at.live(frame.distance(program.source(at, loaded)));
                         const Value g = program.upstream(at, loaded) * weight_at(at);
                         sum_g = sum_g + g;
                         sum_g_times_d = fma(g, d, sum_g_times_d);
                         sum_d = sum_d + d;
                       });
    sums += GradientSums<double>{sum_g.total(), sum_g_times_d.total(), sum_d.total()};
  }
  return sums;
}

template <class Program, class T>
__attribute__((flatten)) void backward(const void* erased, const Norm& shared_norm,
                                       const Grid& grid, const Task& task) {
  using Real = Wide<T>;
  using Value = Pack<Real>;
  const Program program = *static_cast<const Program*>(erased);
  const Norm norm = shared_norm;
  auto* tile_sums = static_cast<GradientSums<double>*>(grid.tile_sums);
  const auto partials_in = [&](void* all) {
    if (all == nullptr) return WideRows{};
    return WideRows{static_cast<Real*>(all) + task.row_block * norm.columns(), 0, true};
  };
  const WideRows weight_partials = partials_in(grid.weight_partials);
  const WideRows bias_partials = partials_in(grid.bias_partials);

  for (int64_t row = task.row_begin; row < task.row_end; ++row) {
    for (int64_t group = 0; group < norm.groups; ++group) {
      const int64_t index = row * norm.groups + group;
      const Span span = tile_of(norm, grid, row, group, task.tile);
      const auto saved = SavedStatistics<Real>::of(norm, index);
      GradientSums<double> sums;
      if (grid.phase == Phase::kFinish) {
        for (int i = 0; i < grid.tiles; ++i) sums += tile_sums[index * grid.tiles + i];
      } else {
        sums = gradient_sums_of<T>(program, norm, span, saved.frame());
      }
      if (grid.phase == Phase::kTileSums) {
        tile_sums[index * grid.tiles + task.tile] = sums;
        continue;
      }

      const double deviation = square_root(saved.template padded_variance<double>(norm));
      const auto scaling =
          GradientScaling<Real>::from(norm, saved.frame(), static_cast<Real>(1 / deviation), sums);
      const bool first = row == task.row_begin;
      for_each_vector<T>(norm, span, [&](const auto& at) {
        Value d_weight = weight_partials && !first ? at.widen(at.load(weight_partials)) : Value();
        Value d_bias = bias_partials && !first ? at.widen(at.load(bias_partials)) : Value();
        finish_backward(program, at, program.load(at), scaling, d_weight, d_bias);
        if (weight_partials) at.store(weight_partials, d_weight);
        if (bias_partials) at.store(bias_partials, d_bias);
      });
    }
  }
}

}  // namespace FUSEGRAD_ISA_NAMESPACE

template <class Program, Isa kIsa>
Kernel kernel(DType dtype) {
  return with_float_type(dtype, [](auto zero) -> Kernel {
    if constexpr (Program::kOnlyHalves && sizeof(zero) > 2) {
      return nullptr;
    } else if constexpr (Program::kBackward) {
      return &FUSEGRAD_ISA_NAMESPACE::backward<Program, decltype(zero)>;
    } else {
      return &FUSEGRAD_ISA_NAMESPACE::forward<Program, decltype(zero)>;
    }
  });
}

}  // namespace fusegrad::row::cpu

#define FUSEGRAD_CPU_KERNELS(...)                                                              \
  template fusegrad::row::cpu::Kernel fusegrad::row::cpu::kernel<__VA_ARGS__, fusegrad::kIsa>( \
      fusegrad::DType)
