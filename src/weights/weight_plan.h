// The format and place of every weight, settled before any of them is read.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/weight_source.h"
#include "formats/packed_matrix.h"
#include "weights/shard.h"

namespace abyssal {

// Where the part of a weight that is held lies in the whole.
struct ShardSlice {
  MatrixLayout whole;
  std::vector<Range> rows;  // Of each of the spec's parts.
  int first_head = 0;
  int first_column = 0;
  int64_t whole_offset = 0;  // In a converted file.
};

// Where a weight lives while the model runs.
enum class Residence : uint8_t {
  kDevice,    // In a device's own memory. It only passes through the RAM.
  kHost,      // Packed into RAM.
  kMapped,    // In a converted file, used where it is mapped.
  kStreamed,  // A routed expert's, left in its file and read when it is chosen.
  kLookedUp,  // A table, left in its file and read a row at a time.
};

// In RAM and in a converted file, a table's row ends in a checksum of its own.
inline int64_t sealed_bytes(const RowType& type) {
  return type.bytes() + int64_t{sizeof(uint32_t)};
}

struct PlannedWeight {
  WeightSpec spec;
  MatrixLayout layout;  // A vector has no columns. It and a table are plain floats.
  int64_t offset = 0;   // In the whole plan's weights, end to end, as `convert` writes them.
  ShardSlice shard;
  Residence residence = Residence::kHost;
  std::optional<RowType> row_type = {};  // For Role::kLookup, in place of the layout's format.

  bool stays_in_file() const {
    return residence == Residence::kStreamed || residence == Residence::kLookedUp;
  }

  int64_t elements() const {
    return int64_t{layout.heads} * layout.rows * std::max(layout.columns, 1);
  }

  // Always whole cache lines, so that weights can lie end to end.
  int64_t bytes() const {
    if (row_type) return round_up(layout.rows * sealed_bytes(*row_type), 64);
    return round_up(spec.role == Role::kVector ? elements() * 4 : layout.bytes(), 64);
  }
};

struct WeightPlan {
  std::vector<PlannedWeight> weights;
  std::string label;  // The `weights` option that it amounts to.
  int64_t bytes = 0;
  bool is_shard = false;  // One rank's part of the whole.
  bool may_map = true;    // A converted file.

  int64_t table_bytes() const;  // The part of `bytes` that is Role::kLookup's.

  void add(WeightSpec spec, WeightFormat format, int scale_group,
           std::optional<RowType> row_type = {});
  void widen(WeightFormat format);  // Holds the weights of that format in float32.
};

// Parts whose formats differ can't share a matrix, so each becomes a weight with this name.
std::string part_name(const std::string& name, int part);
std::vector<WeightSpec> with_parts_apart(std::vector<WeightSpec> table,
                                         const std::function<bool(const WeightSpec&)>& is_apart);

// Without a `wanted` format, every weight keeps its published one.
WeightPlan plan_weights(std::vector<WeightSpec> table, WeightSource& source,
                        std::optional<WeightFormat> wanted);

}  // namespace abyssal
