// Plans and preferences as text.
#include <algorithm>
#include <array>
#include <mutex>
#include <sstream>

#include "core/check.h"
#include "row/plan.h"

namespace fusegrad::row {
namespace {

constexpr std::array<std::string_view, 6> kStorageNames{"registers",      "cluster",  "shared",
                                                        "shared-cluster", "streamed", "split"};

std::string_view name_of(Storage storage) { return kStorageNames[static_cast<size_t>(storage)]; }

std::mutex preferences_mutex;
Preferences current_preferences;

}  // namespace

Preferences parse_preferences(std::string_view words) {
  Preferences result;
  std::istringstream stream{std::string(words)};
  for (std::string word; stream >> word;) {
    const std::string key = word.substr(0, word.find('='));
    const std::string value = word.substr(word.find('=') + 1);
    const auto* storage = std::find(kStorageNames.begin(), kStorageNames.end(), value);
    if (key == "storage" && storage != kStorageNames.end()) {
      result.storage = static_cast<Storage>(storage - kStorageNames.begin());
    } else if (key == "isa") {
      result.isa = parse_isa(value);
    } else if (key == "access") {
      result.access = std::stoi(value);
    } else if (key == "packs") {
      result.packs = std::stoi(value);
    } else if (key == "strip") {
      result.strip = std::stoi(value);
    } else if (key == "threads") {
      result.threads = std::stoi(value);
    } else if (key == "tiles") {
      result.tiles = std::stoi(value);
    } else if (key == "row_blocks") {
      result.row_blocks = std::stoi(value);
    } else if (key == "prefetch") {
      result.prefetch = std::stoi(value);
    } else if (key == "rotate") {
      result.rotate = std::stoi(value) != 0;
    } else {
      Check{"plan preferences"}.fail("unknown choice ", word);
    }
  }
  return result;
}

void set_preferences(const Preferences& preferences) {
  const std::lock_guard lock(preferences_mutex);
  current_preferences = preferences;
}

Preferences preferences() {
  const std::lock_guard lock(preferences_mutex);
  return current_preferences;
}

std::string describe(const CpuPlan& plan) {
  return text(name_of(plan.storage), " on ", name_of(plan.isa), ", ", plan.grid.row_blocks,
              " blocks of ", plan.rows_per_block, " rows, ", plan.grid.tiles, " tiles a row: ",
              plan.storage == Storage::kSplit ? "too few rows to share among threads"
                                              : "a thread takes whole rows");
}

std::string describe(const GpuPlan& plan) {
  constexpr std::array kMasks{"no dropout", "mask read", "mask drawn in place", "mask drawn first"};
  return text(name_of(plan.storage), ", ", plan.launch.blocks, " blocks of ", plan.launch.threads_y,
              " rows x ", plan.launch.threads_x, " lanes x ", plan.kernel.packs, " packs, ",
              plan.kernel.access, " columns an access, strips of ", plan.kernel.strip,
              plan.kernel.rotates ? ", rotated, " : ", ", plan.grid.tiles, " tiles a row, ",
              plan.launch.shared_bytes, " bytes shared, ",
              kMasks[static_cast<size_t>(plan.grid.mask)], ", prefetch ", plan.grid.prefetch_rows,
              ": ", plan.reason);
}

}  // namespace fusegrad::row
