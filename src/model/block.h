// What the parts of a decoder layer have in common.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "checkpoint/weight_store.h"
#include "model/activations.h"

namespace abyssal {

// Consecutive segments whose attention takes the same form.
struct Run {
  enum class Form : uint8_t { kAbsorbed, kExpanded, kSparse };

  SegmentRange segments;
  int first_row = 0;
  int rows = 0;
  Form form = Form::kAbsorbed;

  Tensor rows_of(Tensor batch) const { return batch.slice_rows(first_row, rows); }
};

// The prepared batch, as the layers see it.
struct Pass {
  Backend& backend;
  Communicator& communicator;
  const Activations& activations;
  SegmentRange segments;
  std::span<const Run> runs;
  Tensor angles;
};

// Attention or an MLP: from the normed stream to this rank's term of what is added to it.
class Block {
 public:
  virtual ~Block() = default;
  virtual void forward(const Pass& pass, Tensor x, Tensor out) = 0;
};

class AttentionBlock : public Block {
 public:
  // The part of forward() that writes the caches.
  virtual void remember(const Pass& pass, Tensor x) = 0;
};

// Projections of one input, side by side. They are one matrix unless their formats differ.
struct Projections {
  void apply(Backend& backend, Tensor x, Tensor out) const {
    for (int first = 0; const auto& matrix : matrices) {
      backend.linear(x, *matrix, out.columns(first, matrix->layout().rows));
      first += matrix->layout().rows;
    }
  }

  std::vector<std::unique_ptr<Matrix>> matrices;
};

// Hands the weights under one prefix of the table to one back end.
class Loader {
 public:
  Loader(const WeightStore& store, Backend& backend, std::string prefix = "")
      : store_(store), backend_(backend), prefix_(std::move(prefix)) {}

  Backend& backend() const { return backend_; }
  Loader within(const std::string& name) const { return {store_, backend_, prefix_ + name + "."}; }

  std::unique_ptr<Matrix> matrix(const std::string& name) const { return load(backend_, name); }

  Projections projections(const std::string& name) const {
    Projections loaded;
    for (int part = 0; store_.has(prefix_ + part_name(name, part)); ++part)
      loaded.matrices.push_back(matrix(part_name(name, part)));
    if (loaded.matrices.empty()) loaded.matrices.push_back(matrix(name));
    return loaded;
  }

  std::unique_ptr<Matrix> precise_matrix(const std::string& name) const {
    return backend_.load_precise(store_.matrix(prefix_ + name));
  }

  Owned<float> vector(const std::string& name) const {
    const std::span<const float> values = store_.vector(prefix_ + name);
    Owned<float> owned(backend_, 1, static_cast<int>(values.size()));
    backend_.upload(std::as_bytes(values), owned.view().data);
    return owned;
  }

  Owned<float> vector_if(bool present, const std::string& name) const {
    return present ? vector(name) : Owned<float>();
  }

  Mlp mlp(ExpertRunner& onto) const {
    return {load(onto, "gate"), load(onto, "up"), load(onto, "down")};
  }
  Mlp mlp() const { return mlp(backend_); }

 private:
  std::unique_ptr<Matrix> load(ExpertRunner& onto, const std::string& name) const {
    return onto.load(store_.matrix(prefix_ + name));
  }

  const WeightStore& store_;
  Backend& backend_;
  std::string prefix_;
};

}  // namespace abyssal
