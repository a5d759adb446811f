#include <algorithm>
#include <array>
#include <cctype>
#include <cmath>

#include "core/check.h"
#include "emulator/simt.h"
#include "ops/matmul/direct/direct.h"
#include "ops/matmul/sum_rows.h"
#include "support.h"

namespace fusegrad::testing {
namespace {

using matmul::Axis;
using matmul::Contraction;
using matmul::direct::Form;
using matmul::direct::Plan;

// Each tensor's axes, outermost first: p and q are batch axes, and r is reduced. A capital letter
// runs backwards.
struct Shape {
  std::string a;
  std::string b;
  std::string c;
  int64_t m = 1;
  int64_t n = 1;
  int64_t k = 1;
  int64_t p = 1;
  int64_t q = 1;
  int64_t r = 1;
};

// With no data.
Contraction contraction_of(const Shape& shape, DType dtype) {
  constexpr std::string_view kLetters = "mnkpqr";
  Axis axes[]{{shape.m}, {shape.n}, {shape.k}, {shape.p}, {shape.q}, {shape.r}};
  const auto lay_out = [&](const std::string& letters, int64_t Axis::*tensor) {
    int64_t stride = 1;
    for (const char letter : std::string(letters.rbegin(), letters.rend())) {
      Axis& axis = axes[kLetters.find(static_cast<char>(std::tolower(letter)))];
      axis.*tensor = std::isupper(letter) != 0 ? -stride : stride;
      stride *= axis.size;
    }
  };
  lay_out(shape.a, &Axis::a);
  lay_out(shape.b, &Axis::b);
  lay_out(shape.c, &Axis::c);
  Contraction problem;
  problem.dtype = dtype;
  problem.m = axes[0];
  problem.n = axes[1];
  problem.k = axes[2];
  if (shape.p > 1) problem.batch.push_back(axes[3]);
  if (shape.q > 1) problem.batch.push_back(axes[4]);
  if (shape.r > 1) problem.reduced.push_back(axes[5]);
  return problem;
}

// The offsets of every term.
std::vector<Axis> terms_of(const Contraction& problem) {
  std::vector<Axis> axes{problem.m, problem.n, problem.k};
  axes.insert(axes.end(), problem.batch.begin(), problem.batch.end());
  axes.insert(axes.end(), problem.reduced.begin(), problem.reduced.end());
  std::vector<Axis> terms(1);
  for (const Axis& axis : axes) {
    const int64_t count = std::ssize(terms);
    for (int64_t i = count; i < count * axis.size; ++i) {
      const Axis last = terms[i - count];
      terms.push_back({1, last.a + axis.a, last.b + axis.b, last.c + axis.c});
    }
  }
  return terms;
}

class MatmulDirectTest : public BackendTest {
 protected:
  // `offset` elements misalign every tensor.
  Plan expect_product(const Shape& shape, DType dtype, const std::string& choices = "",
                      int offset = 0) {
    Contraction problem = contraction_of(shape, dtype);
    const std::vector<Axis> terms = terms_of(problem);
    const Owned a = Owned::random({dtype, {problem.elements_of(&Axis::a)}}, offset);
    const Owned b = Owned::random({dtype, {problem.elements_of(&Axis::b)}}, offset);
    const Owned c({dtype, {problem.results()}}, offset);
    const int64_t a_origin = -std::ranges::min(terms, {}, &Axis::a).a;
    const int64_t b_origin = -std::ranges::min(terms, {}, &Axis::b).b;
    problem.a = static_cast<const char*>(a.view().data) + a_origin * size_of(dtype);
    problem.b = static_cast<const char*>(b.view().data) + b_origin * size_of(dtype);
    problem.c = c.view().mutable_data();
    const Plan plan =
        matmul::direct::plan_for(problem, cuda::profile(context_), kH100, Choices(choices)).value();
    run(context_, problem, plan);

    const Values of_a = a.values();
    const Values of_b = b.values();
    std::vector<long double> sums(problem.results());
    for (const Axis& term : terms)
      sums[term.c] += of_a[a_origin + term.a] * of_b[b_origin + term.b];
    EXPECT_TRUE(is_rounded(c.view(), {sums.begin(), sums.end()}, std::sqrt(problem.terms())))
        << text(dtype, ' ', shape.a, ',', shape.b, "->", shape.c, ' ', describe(plan));
    return plan;
  }
};

TEST_P(MatmulDirectTest, RunsEveryKernel) {
  const Shape outer{"pm", "pn", "pmn", 5, 24, 1, 11};
  const Shape rows{"pkm", "pkn", "pmn", 3, 24, 11, 5};
  const Shape dots{"pmk", "pnk", "pmn", 3, 16, 40, 3};
  const Shape ragged_dots{"pmk", "pnk", "pmn", 2, 11, 24, 3};
  const Shape one_dot{"pk", "pk", "p", 1, 1, 328, 5};
  for (const DType dtype : kFloats) {
    for (const int access : {1, 2, 16 / size_of(dtype)}) {
      for (const auto& [form, shape] :
           {std::pair{"outer", outer}, std::pair{"rows", rows}, std::pair{"dots", dots},
            std::pair{"dots", ragged_dots}, std::pair{"dots", one_dot}}) {
        for (const char* spread : {"", " lanes=1 splits=2"}) {
          const std::string choices = text("form=", form, " access=", access);
          const Plan plan = expect_product(shape, dtype, choices + spread);
          // With these shapes, only a narrow access could be cheaper than the one asked for.
          EXPECT_TRUE(describe(plan).starts_with(choices) || access == 2) << describe(plan);
        }
      }
    }
  }
}

TEST_P(MatmulDirectTest, SharesSumsAmongAnyLanesAndSplits) {
  for (const Shape& shape : {Shape{"k", "kn", "n", 1, 12, 700}, Shape{"k", "nk", "n", 1, 6, 1200},
                             Shape{"rmk", "rnk", "mn", 4, 4, 12, 1, 1, 70},
                             Shape{"rkm", "rkn", "mn", 3, 5, 19, 1, 1, 9}}) {
    for (const int lanes : {1, 2, 16, 64, 256}) {
      expect_product(shape, DType::kFloat32, text("lanes=", lanes, " splits=", lanes % 3 + 1));
    }
    expect_product(shape, DType::kBFloat16);
  }
}

TEST_P(MatmulDirectTest, TakesAnyStridesAndAlignment) {
  for (const Shape& shape :
       {Shape{"pqmk", "pqkn", "pqmn", 3, 3, 3, 4, 5}, Shape{"pmk", "qkn", "pqmn", 2, 8, 2, 3, 7},
        Shape{"pkm", "pnk", "pmn", 8, 8, 8, 5}, Shape{"PMK", "pKN", "mpn", 5, 6, 7, 3},
        Shape{"mkp", "knp", "mnp", 2, 3, 4, 9}, Shape{"m", "kn", "mn", 3, 8, 20},
        Shape{"mk", "k", "mn", 3, 8, 16}, Shape{"mk", "k", "m", 70, 1, 16},
        Shape{"km", "k", "m", 72, 1, 9}, Shape{"Rm", "rn", "mn", 3, 4, 1, 1, 1, 30},
        Shape{"m", "", "m", 2104}, Shape{"", "", ""}, Shape{"p", "p", "p", 1, 1, 1, 40},
        Shape{"qM", "pNq", "mqpn", 3, 4, 1, 5, 2}, Shape{"pm", "n", "mnp", 3, 2, 1, 8}}) {
    for (const char* form : {"", "form=rows", "form=dots"}) {
      expect_product(shape, DType::kFloat16, form);
    }
    expect_product(shape, DType::kFloat32, "", 1);
  }
}

TEST_P(MatmulDirectTest, MultipliesWholeMatricesOnlyWhereTheyLieBackToBack) {
  const auto form_of = [&](const Shape& shape, DType dtype, int offset = 0) {
    return expect_product(shape, dtype, "form=whole tiles=4", offset).form;
  };
  for (const DType dtype : kFloats) {
    for (const Shape& shape :
         {Shape{"pmk", "pkn", "pmn", 6, 6, 6, 131}, Shape{"pkm", "pnk", "pmn", 3, 5, 7, 11},
          Shape{"pmk", "pnk", "pnm", 13, 9, 2, 27}, Shape{"pk", "pkn", "pn", 1, 3, 3, 2}}) {
      EXPECT_EQ(form_of(shape, dtype), Form::kWhole);
    }
  }
  EXPECT_EQ(form_of({"pmk", "pkn", "pmn", 2, 2, 2, 1031}, DType::kFloat16), Form::kWhole);
  EXPECT_NE(form_of({"pmk", "pkn", "pmn", 3, 3, 3, 9}, DType::kFloat16, 1), Form::kWhole);
  for (const char* a : {"mk", "mpk", "pMk", "Pmk"}) {
    EXPECT_NE(form_of({a, "pkn", "pmn", 3, 3, 3, 9}, DType::kFloat16), Form::kWhole);
  }
}

TEST_P(MatmulDirectTest, GivesWholeMatricesOfAnyLayoutToTheTensorCores) {
  using Sizes = std::array<int64_t, 3>;
  for (const auto& [m, n, k] : {Sizes{6, 6, 6}, {7, 8, 3}, {1, 5, 8}, {22, 18, 20}, {9, 33, 17}}) {
    for (int layout = 0; layout < 8; ++layout) {
      const Shape shape{(layout & 1) != 0 ? "pmk" : "pkm",
                        (layout & 2) != 0 ? "pnk" : "pkn",
                        (layout & 4) != 0 ? "pmn" : "pnm",
                        m,
                        n,
                        k,
                        11};
      const DType dtype = layout % 3 == 0 ? DType::kFloat16 : DType::kBFloat16;
      EXPECT_EQ(expect_product(shape, dtype, "form=whole tiles=8 chunk=1").tile.columns,
                std::max({m, n, k}) > 8 ? 16 : 8);
      if (m > 8) expect_product(shape, dtype, "form=whole tiles=32 chunk=8");
    }
  }
}

TEST_P(MatmulDirectTest, KeepsWideAccessesForLongVectorsOfAnyLength) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat64}) {
    EXPECT_GT(expect_product({"", "n", "n", 1, 16391}, dtype).tail, 0);
    EXPECT_GT(expect_product({"k", "k", "", 1, 1, 16391}, dtype).tail, 0);
    EXPECT_GT(expect_product({"k", "k", "", 1, 1, 16385}, dtype, "splits=3").tail, 0);
  }
}

INSTANTIATE_TEST_SUITE_P(Backends, MatmulDirectTest,
                         ::testing::Values(Backend{Device::kCuda, "", false},
                                           Backend{Device::kCuda, "", true}),
                         name_of_backend);

class MatmulDirectSumTest : public BackendTest {
 protected:
  void expect_sums(const Owned& in, int64_t columns, DType out_dtype, int offset = 0) {
    const int64_t rows = in.view().sizes[0];
    const int64_t stride = in.view().sizes[1];
    const Owned out({out_dtype, {columns}}, offset);
    run(context_, matmul::SumRows{in.view().data, in.view().dtype, rows, columns, stride,
                                  out.view().mutable_data(), out_dtype});
    const Values values = in.values();
    std::vector<long double> sums(columns);
    for (int64_t i = 0; i < rows * columns; ++i) {
      sums[i % columns] += values[i / columns * stride + i % columns];
    }
    EXPECT_TRUE(is_rounded(out.view(), {sums.begin(), sums.end()}, std::sqrt(rows)))
        << text(in.view().dtype, ' ', in.view().sizes, " to ", out_dtype);
  }
};

TEST_P(MatmulDirectSumTest, SumsEveryDtypeAndShape) {
  for (const DType dtype : kFloats) {
    for (const Dims& sizes : {Dims{1, 1}, Dims{3, 2104}, Dims{531, 6}, Dims{301, 40}}) {
      expect_sums(Owned::random({dtype, sizes}), sizes[1], dtype);
    }
    expect_sums(Owned::random({dtype, {1100, 24}}, 1), 19, dtype);
    expect_sums(Owned::random({dtype, {131, 700}}), 700, dtype);
  }
}

TEST_P(MatmulDirectSumTest, RoundsPartialSumsOnce) {
  for (const DType out_dtype : {DType::kFloat16, DType::kBFloat16}) {
    for (const int offset : {0, 1}) {
      expect_sums(Owned::random({DType::kFloat32, {132, 72}}), 68, out_dtype, offset);
    }
  }
}

TEST_P(MatmulDirectSumTest, DoesNotDriftOverManyEqualTerms) {
  const Owned in({DType::kFloat32, {200'003, 1}});
  std::fill_n(static_cast<float*>(in.view().mutable_data()), in.view().numel(), 0.1F);
  expect_sums(in, 1, DType::kFloat32);
}

INSTANTIATE_TEST_SUITE_P(Backends, MatmulDirectSumTest,
                         ::testing::Values(Backend{Device::kCpu, "isa=baseline"},
                                           Backend{Device::kCpu, "isa=avx2"},
                                           Backend{Device::kCpu, "isa=avx512"},
                                           Backend{Device::kCuda, "", false},
                                           Backend{Device::kCuda, "", true}),
                         name_of_backend);

std::optional<Plan> plan_on_h100(const Contraction& problem) {
  return matmul::direct::plan_for(problem, {132, 228 * 1024, 227 * 1024, int64_t{50} << 20}, kH100);
}

std::optional<Plan> plan_on_h100(const Shape& shape, DType dtype = DType::kBFloat16) {
  return plan_on_h100(contraction_of(shape, dtype));
}

TEST(MatmulDirectPlanTest, ExpectsThinProductsToRunNearTheCopyRate) {
  for (const auto& [form, shape] :
       {std::pair{Form::kDots, Shape{"pk", "pnk", "pn", 1, 64, 32, 262144}},
        std::pair{Form::kOuter, Shape{"pm", "pn", "pmn", 64, 32, 1, 262144}},
        std::pair{Form::kRows, Shape{"kpm", "kpn", "pmn", 8, 8, 8, 1 << 20}},
        std::pair{Form::kWhole, Shape{"pkm", "pkn", "pmn", 7, 7, 7, 1 << 20}},
        std::pair{Form::kRows, Shape{"km", "k", "m", 128, 1, 1 << 20}},
        std::pair{Form::kDots, Shape{"k", "k", "", 1, 1, int64_t{1} << 33}}}) {
    alignas(16) static const char other = 0;
    Contraction problem = contraction_of(shape, DType::kBFloat16);
    problem.b = &other;
    const Plan plan = plan_on_h100(problem).value();
    const int64_t elements =
        problem.elements_of(&Axis::a) + problem.elements_of(&Axis::b) + problem.results();
    const double floor = 2 * static_cast<double>(elements) / 3.03e6;
    EXPECT_EQ(plan.form, form);
    EXPECT_EQ(plan.access, 8);
    EXPECT_GT(plan.microseconds, floor);
    EXPECT_LT(plan.microseconds, 1.4 * floor) << describe(plan);
  }
}

TEST(MatmulDirectPlanTest, KeepsWholeMatricesFromCrowdingOneBank) {
  const auto plan_of = [](int64_t side, int64_t k, DType dtype) {
    alignas(16) static const char other = 0;
    Contraction problem = contraction_of({"pmk", "pnk", "pmn", side, side, k, 30'000}, dtype);
    problem.b = &other;
    return plan_on_h100(problem).value();
  };
  EXPECT_EQ(plan_of(22, 22, DType::kBFloat16).tile.columns, 32);
  EXPECT_EQ(plan_of(2, 63, DType::kFloat32).form, Form::kWhole);
  EXPECT_EQ(plan_of(2, 64, DType::kFloat32).form, Form::kDots);
}

// It may be the last row of its storage, so a whole matrix from there would reach past the end.
TEST(MatmulDirectPlanTest, DoesNotReadARepeatedRowAsAWholeMatrix) {
  alignas(16) static const char other = 0;
  Contraction problem = contraction_of({"pmk", "pkn", "pmn", 16, 16, 16, 4096}, DType::kBFloat16);
  problem.b = &other;
  EXPECT_EQ(plan_on_h100(problem).value().form, Form::kWhole);
  problem.k.b = 0;
  const std::optional<Plan> plan = plan_on_h100(problem);
  EXPECT_TRUE(!plan || plan->form != Form::kWhole);
}

TEST(MatmulDirectPlanTest, RefusesWhatNoKernelTakes) {
  EXPECT_FALSE(plan_on_h100({"mk", "kn", "mn", 33, 33, 33}));
  EXPECT_FALSE(plan_on_h100({"mk", "kn", "mn", 2, 2, 2}, DType::kComplex64));
  EXPECT_FALSE(plan_on_h100({"m", "n", "mn", 100'001, 100'001}));
  EXPECT_FALSE(plan_on_h100({"pk", "pk", "p", 1, 1, int64_t{1} << 31, 2}));
}

}  // namespace
}  // namespace fusegrad::testing
