#pragma once

#include <span>
#include <string>

#include "backend/device.h"
#include "model/block.h"
#include "weights/pack.h"
#include "weights/weight_store.h"

namespace abyssal {

// Who holds a model. All must outlive it.
struct Placement {
  Device& device;
  Communicator* communicator = nullptr;  // Null: no other rank holds anything.
};

// Hands the weights under one prefix of the table to whoever is to hold them.
class Loader {
 public:
  Loader(const WeightStore& store, const Placement& placement, std::string prefix = "")
      : store_(store), placement_(placement), prefix_(std::move(prefix)) {}

  Device& device() const { return placement_.device; }
  Loader within(const std::string& name) const {
    return {store_, placement_, prefix_ + name + "."};
  }

  std::unique_ptr<Matrix> matrix(const std::string& name) const {
    return device().load(packed(name));
  }
  std::unique_ptr<Matrix> precise_matrix(const std::string& name) const {
    return device().load_precise(packed(name));
  }

  Projections projections(const std::string& name) const {
    Projections loaded;
    for (int part = 0; store_.has(prefix_ + part_name(name, part)); ++part)
      loaded.matrices.push_back(matrix(part_name(name, part)));
    if (loaded.matrices.empty()) loaded.matrices.push_back(matrix(name));
    return loaded;
  }

  // Or a table.
  Owned<float> vector(const std::string& name) const {
    const View<const float> values = store_.floats(prefix_ + name);
    return uploaded<float>(values, {values.data, values.at(values.rows)});
  }
  std::vector<float> host_floats(const std::string& name) const {
    const View<const float> values = store_.floats(prefix_ + name);
    return {values.data, values.at(values.rows)};
  }

  // A table of whole numbers.
  Owned<int32_t> indices(const std::string& name, int bound) const {
    const View<const float> values = store_.floats(prefix_ + name);
    return uploaded<int32_t>(values, as_indices(name, values, bound));
  }
  std::vector<int32_t> host_indices(const std::string& name, int bound) const {
    return as_indices(name, store_.floats(prefix_ + name), bound);
  }

  RowStore& tables() const { return *store_.tables(); }

  Owned<float> vector_if(bool present, const std::string& name) const {
    return present ? vector(name) : Owned<float>();
  }

  // Of the routed expert under this prefix: whether it stays in RAM or on disk.
  bool is_for_cpu() const { return store_.is_for_cpu(prefix_ + "gate"); }

  ExpertSource* experts_on_disk(int layer) const {
    return store_.streamed() != nullptr ? store_.streamed()->layer(layer) : nullptr;
  }

  Mlp mlp(float limit, bool for_cpu = false) const {
    const auto load = [&](const char* name) {
      return for_cpu ? device().load_for_cpu(packed(name)) : matrix(name);
    };
    return {load("gate"), load("up"), load("down"), limit};
  }

 private:
  // The file is checked here, since a converted one is read nowhere else.
  std::vector<int32_t> as_indices(const std::string& name, View<const float> values,
                                  int bound) const {
    const std::span all(values.data, values.at(values.rows));
    check_indices(prefix_ + name, all, values.width, bound);
    return {all.begin(), all.end()};
  }

  template <typename T>
  Owned<T> uploaded(View<const float> shape, std::span<const T> values) const {
    Owned<T> owned(device(), shape.rows, shape.width);
    device().upload(std::as_bytes(values), owned.view().data);
    return owned;
  }

  PackedMatrix packed(const std::string& name) const { return store_.matrix(prefix_ + name); }

  const WeightStore& store_;
  Placement placement_;
  std::string prefix_;
};

}  // namespace abyssal
