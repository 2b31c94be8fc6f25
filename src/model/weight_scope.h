#pragma once

#include <string>
#include <utility>
#include <vector>

#include "checkpoint/weight_spec.h"

namespace abyssal {

// Adds weights to the table, under a prefix of our own names and a prefix of the names on disk.
class WeightScope {
 public:
  explicit WeightScope(std::vector<WeightSpec>& table) : table_(table) {}

  WeightScope within(const std::string& ours, const std::string& on_disk) const {
    WeightScope inner = *this;
    inner.ours_ += ours + ".";
    inner.on_disk_ += on_disk + ".";
    return inner;
  }

  WeightScope in_layer(int layer) const {
    WeightScope inner = *this;
    inner.layer_ = layer;
    return inner;
  }

  // For weights that decide which keys are attended to, and nothing else.
  WeightScope only_ranking() const {
    WeightScope inner = *this;
    inner.only_ranks_ = true;
    return inner;
  }

  // The parts, stacked by rows.
  WeightSpec& add(const std::string& name, Role role, std::vector<Part> parts,
                  ShardAxis column_axis = ShardAxis::kNone) const {
    WeightSpec& spec = table_.emplace_back();
    spec.name = ours_ + name;
    spec.role = role;
    spec.layer = layer_;
    spec.only_ranks = only_ranks_;
    spec.columns = parts[0].columns;
    spec.column_axis = column_axis;
    for (Part& part : parts) {
      part.tensor.insert(0, on_disk_);
      spec.rows += part.rows;
    }
    spec.parts = std::move(parts);
    return spec;
  }

  // A matrix that takes its block's input. If one is added so, then whatever reads that input must
  // be, since quantising may move scales between the norm before the block and these matrices.
  WeightSpec& add_input(const std::string& name, Role role, std::vector<Part> parts) const {
    WeightSpec& spec = add(name, role, std::move(parts));
    spec.reads_norm = true;
    return spec;
  }

  void vector(const std::string& name, const std::string& tensor, int size) const {
    add(name, Role::kVector, {{tensor, size}});
  }

  // A matrix that stays plain float32, and that every rank holds whole.
  void table(const std::string& name, const Part& part) const { add(name, Role::kVector, {part}); }

  // `rows` rows of each head of one tensor.
  WeightSpec& per_head(const std::string& name, const Part& part, int rows,
                       const HeadSlice& slice) const {
    WeightSpec& spec = add(name, Role::kPerHead, {part});
    spec.heads = part.rows / slice.stride;
    spec.rows = rows;
    spec.slice = slice;
    spec.copy = slice.transposed;
    if (slice.transposed) std::swap(spec.rows, spec.columns);
    return spec;
  }

  // A norm, and after it the block that add_block() adds.
  template <typename AddBlock>
  void normed(const std::string& name, const std::string& tensor, int size,
              const AddBlock& add_block) const {
    std::vector<size_t> members = {table_.size()};
    vector(name, tensor, size);
    add_block();
    std::vector<Part> inputs;
    for (size_t i = members[0]; i < table_.size(); ++i) {
      if (!table_[i].reads_norm) continue;
      members.push_back(i);
      inputs.insert(inputs.end(), table_[i].parts.begin(), table_[i].parts.end());
    }
    for (const size_t i : members) table_[i].balanced = inputs;
  }

 private:
  std::vector<WeightSpec>& table_;
  std::string ours_;
  std::string on_disk_;
  int layer_ = -1;
  bool only_ranks_ = false;
};

}  // namespace abyssal
