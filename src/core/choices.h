// Choices that tests and tuning take away from the planners, and the planners' report.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "core/cpu.h"

namespace fusegrad {

// A planner passes over a choice that cannot hold the problem.
class Choices {
 public:
  Choices() = default;
  // Reads words such as "storage=split tiles=3".
  explicit Choices(std::string_view words);

  [[nodiscard]] std::optional<int> number(std::string_view key) const;
  [[nodiscard]] std::optional<Isa> isa() const;

  // The enumerator at the place that the chosen word has in `names`.
  template <class Enum>
  [[nodiscard]] std::optional<Enum> one_of(std::string_view key,
                                           std::span<const std::string_view> names) const {
    const std::optional<int> place = place_in(key, names);
    return place ? std::optional(static_cast<Enum>(*place)) : std::nullopt;
  }

 private:
  [[nodiscard]] std::optional<int> place_in(std::string_view key,
                                            std::span<const std::string_view> names) const;

  std::map<std::string, std::string, std::less<>> values_;
};

// They hold for the whole process, because autograd runs backward on threads of its own.
void set_choices(const Choices& chosen);
Choices choices();

// The best instruction set that the CPU and the choices allow.
Isa chosen_isa();

// Whether FUSEGRAD_DEBUG_PLAN asks for each call's plan on stderr.
bool debugging_plans();

}  // namespace fusegrad
