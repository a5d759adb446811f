// The GPU's products, and what becomes of each tile.
#include "ops/sampled_softmax/tile.h"

namespace fusegrad::sampled_softmax::gpu {
namespace {

template <class Real>
FUSEGRAD_DEVICE Real odds_of(Real lead, const Rule& rule) {
  if constexpr (sizeof(Real) == 8) {
    return std::exp(lead * rule.sharpness.as<Real>());
  } else {
    return cuda::quick_exp(lead * rule.sharpness.as<Real>());
  }
}

// What is known of a tile's rows and columns, in shared memory.
template <class Tile>
struct Facts {
  using Real = typename Tile::Real;
  static_assert(sizeof(Query<Real>) * Tile::kSide == 16 * kTileThreads / 2);

  Query<Real> queries[Tile::kSide];
  Negative<Real> negatives[Tile::kSide];

  static FUSEGRAD_DEVICE Facts& held() {
    return *reinterpret_cast<Facts*>(cuda::shared_memory() + Tile::kSharedBytes);
  }

  // They arrive with the factors' first step.
  static FUSEGRAD_DEVICE void start_copy(const Product& product, const Product::Task& task) {
    constexpr int kEach = sizeof(Query<Real>);
    const bool of_rows = cuda::thread_x() < kTileThreads / 2;
    const int64_t byte =
        (of_rows ? task.row : task.column) * kEach + cuda::thread_x() % (kTileThreads / 2) * 16;
    const void* all = of_rows ? product.query_facts : product.negative_facts;
    cuda::cp_async<16>(reinterpret_cast<char*>(&held()) + cuda::thread_x() * 16,
                       cuda::advance(all, byte),
                       byte < (of_rows ? task.rows : product.columns) * kEach);
  }
};

// How many of a tile's lines lie before `end`.
FUSEGRAD_DEVICE int lines_before(int64_t end, int64_t first) {
  return static_cast<int>(lesser<int64_t>(end - first, tile_side(2)));
}

// Turns dot products into scores. A hit gets `hit_score`, and a column of padding no score.
template <class Tile, class Real>
FUSEGRAD_DEVICE void score(Tile& tile, const Product& product, const Product::Task& task,
                           Real hit_score) {
  const auto& facts = Facts<Tile>::held();
  const int present = lines_before(product.negatives, task.column) - Tile::first_column();
  int64_t positives[Tile::kCount];
  FUSEGRAD_UNROLL
  for (int i = 0; i < Tile::kCount; ++i) positives[i] = facts.queries[Tile::row(i)].positive;
  FUSEGRAD_UNROLL
  for (int j = 0; j < Tile::kCount; ++j) {
    const Negative<Real> negative = facts.negatives[Tile::first_column() + j];
    const bool may_hit = j < present && product.rule.removes_hits;
    const Real shift = j < present ? negative.shift : -kNoScore<Real>;
    FUSEGRAD_UNROLL
    for (int i = 0; i < Tile::kCount; ++i) {
      const bool is_hit = may_hit && negative.id == positives[i];
      tile(i, j) = is_hit ? hit_score : std::fma(tile(i, j), negative.scale, -shift);
    }
  }
}

// Four lanes hold a part.
template <class Tile>
FUSEGRAD_DEVICE void store_parts(Tile& tile, const Product& product, const Product::Task& task) {
  using Real = typename Tile::Real;
  const int rows = cuda::thread_x() % 4 == 0 ? lines_before(task.rows, task.row) : 0;
  Part<Real>* part = static_cast<Part<Real>*>(product.parts) +
                     (task.row + Tile::row(0)) * product.parts_each +
                     (task.column + Tile::warp_column()) / (Tile::kSide / 4);
  FUSEGRAD_UNROLL
  for (int i = 0; i < Tile::kCount; ++i) {
    Real top = tile(i, 0);
    FUSEGRAD_UNROLL
    for (int j = 1; j < Tile::kCount; ++j) top = std::fmax(top, tile(i, j));
    for (const int mask : {1, 2}) top = std::fmax(top, cuda::shuffle_xor(top, mask));
    Real odds = 0;
    FUSEGRAD_UNROLL
    for (int j = 0; j < Tile::kCount; ++j) odds += odds_of(tile(i, j) - base_of(top), product.rule);
    for (const int mask : {1, 2}) odds += cuda::shuffle_xor(odds, mask);
    if (Tile::row(i) < rows) *part = {top, odds};
    part = cuda::advance(part, 8 * product.parts_each * int64_t{sizeof(*part)});
  }
}

template <class T, bool kOnTensorCores>
FUSEGRAD_DEVICE void store_slopes(Tile<T, kOnTensorCores>& tile, const Product& product,
                                  const Product::Task& task) {
  using Real = Wide<T>;
  using Shape = Tile<T, kOnTensorCores>;
  const auto& facts = Facts<Shape>::held();
  const int64_t column = task.column + Shape::first_column();
  if (column >= product.columns) return;
  const int rows = lines_before(task.rows, task.row);
  T* out =
      cuda::advance(static_cast<T*>(product.slopes),
                    ((task.row + Shape::row(0)) * product.columns + column) * int64_t{sizeof(T)});
  Real scales[Shape::kCount];
  FUSEGRAD_UNROLL
  for (int j = 0; j < Shape::kCount; ++j)
    scales[j] = facts.negatives[Shape::first_column() + j].scale;
  FUSEGRAD_UNROLL
  for (int i = 0; i < Shape::kCount; ++i) {
    const Query<Real>& query = facts.queries[Shape::row(i)];
    Real slopes[Shape::kCount];
    FUSEGRAD_UNROLL
    for (int j = 0; j < Shape::kCount; ++j) {
      // No score is above the top, unless the setting for TF32 has changed since forward.
      const Real lead = lesser<Real>(tile(i, j) - query.top, 0);
      slopes[j] = odds_of(lead, product.rule) * query.factor * scales[j];
      if constexpr (kOnTensorCores && sizeof(T) == 4) {
        slopes[j] = bit_cast<float>(cuda::to_tf32(slopes[j]));
      }
    }
    if (Shape::row(i) < rows) cuda::Run<T, Shape::kCount>::rounded(slopes).store(out);
    out = cuda::advance(out, 8 * product.columns * int64_t{sizeof(T)});
  }
}

template <class Tile>
FUSEGRAD_DEVICE void store_sums(Tile& tile, const Product& product, const Product::Task& task) {
  using Real = typename Tile::Real;
  using Two = cuda::Run<Real, 2>;
  const int rows = lines_before(task.rows, task.row);
  const int columns = lines_before(product.width, task.column);
  const int64_t row = task.split * product.rows() + task.row + Tile::row(0);
  Real* sums =
      static_cast<Real*>(product.sums) + row * product.width + task.column + Tile::column(0);
  FUSEGRAD_UNROLL
  for (int i = 0; i < Tile::kCount; ++i) {
    const auto exists = [&](int j) { return Tile::row(i) < rows && Tile::column(j) < columns; };
    Two held[Tile::kCount / 2]{};
    FUSEGRAD_UNROLL
    for (int j = 0; j < Tile::kCount; j += 2) {
      if (task.adds && exists(j)) held[j / 2] = Two::load(sums + 4 * j);
    }
    FUSEGRAD_UNROLL
    for (int j = 0; j < Tile::kCount; j += 2) {
      const Two total{{held[j / 2][0] + tile(i, j), held[j / 2][1] + tile(i, j + 1)}};
      if (exists(j)) total.store(sums + 4 * j);
    }
    sums = cuda::advance(sums, 8 * product.width * int64_t{sizeof(Real)});
  }
}

// The part of a matrix of that `pitch` that a task reads: from `line` up to `lines`.
template <class T, Major kMajor>
FUSEGRAD_DEVICE Factor<T> factor_of(const void* data, int64_t pitch, int64_t line, int64_t lines,
                                    int64_t term) {
  const int64_t first = kMajor == Major::kLines ? line * pitch + term : term * pitch + line;
  return {cuda::advance(static_cast<const T*>(data), first * int64_t{sizeof(T)}), pitch,
          lines_before(lines, line)};
}

template <class T, bool kOnTensorCores, Form kForm>
FUSEGRAD_KERNEL_FOR(kTileThreads, 2)
product_kernel(FUSEGRAD_CONSTANT Product product) {
  using Real = Wide<T>;
  constexpr bool kScores = kForm == Form::kScores;
  constexpr Major kOfA = kForm == Form::kOfNegatives ? Major::kTerms : Major::kLines;
  constexpr Major kOfB = kScores ? Major::kLines : Major::kTerms;
  cuda::await_earlier_kernels();
  cuda::admit_next_kernel();
  Tile<T, kOnTensorCores> tile;
  uint32_t index = cuda::block_index();
  Product::Task task = product.task(index, tile.kSide);
  if (task.is_idle()) return;
  if constexpr (kScores) Facts<decltype(tile)>::start_copy(product, task);
  const void* a = kScores ? product.query_rows : product.slopes;
  const void* b = kForm == Form::kOfNegatives ? product.query_rows : product.negative_rows;
  tile.template multiply<kOfA, kOfB>(
      factor_of<T, kOfA>(a, kScores ? product.width : product.columns, task.row, task.rows,
                         task.begin),
      factor_of<T, kOfB>(b, product.width, task.column, product.across(), task.begin),
      static_cast<int>(task.end - task.begin));
  // Finding the task again spares the loop its registers.
  cuda::forget(index);
  task = product.task(index, tile.kSide);
  if constexpr (kScores) {
    // A hit has no slope, whatever its score.
    const bool is_forward = product.parts != nullptr;
    score(tile, product, task, is_forward ? product.rule.hit_score.as<Real>() : kNoScore<Real>);
    if (is_forward) return store_parts(tile, product, task);
    store_slopes(tile, product, task);
  } else {
    store_sums(tile, product, task);
  }
}

template <class T, bool kOnTensorCores>
void launch(const Context& context, const Product& product) {
  using Shape = Tile<T, kOnTensorCores>;
  const cuda::Kernel kernels[]{
      cuda::handle_of<&product_kernel<T, kOnTensorCores, Form::kScores>>(),
      cuda::handle_of<&product_kernel<T, kOnTensorCores, Form::kOfQueries>>(),
      cuda::handle_of<&product_kernel<T, kOnTensorCores, Form::kOfNegatives>>()};
  const int64_t tasks = product.tiles(Shape::kSide) * product.splits;
  cuda::launch(context, kernels[static_cast<int>(product.form)],
               {tasks, kTileThreads, 1, Shape::kSharedBytes + int{sizeof(Facts<Shape>)}}, product);
}

}  // namespace

void run(const Context& context, const Product& product) {
  if (product.is_tf32) return launch<float, true>(context, product);
  with_float_type(product.dtype,
                  [&](auto zero) { launch<decltype(zero), sizeof(zero) == 2>(context, product); });
}

}  // namespace fusegrad::sampled_softmax::gpu
