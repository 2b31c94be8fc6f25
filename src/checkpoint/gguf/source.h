#pragma once

#include "checkpoint/gguf/archive.h"
#include "checkpoint/weight_source.h"

namespace abyssal::gguf {

// Finds the tensors of a GGUF file by the names that published checkpoints give them.
class Source final : public WeightSource {
 public:
  explicit Source(const std::filesystem::path& first_shard) : archive_(first_shard) {}

  const Archive& archive() const { return archive_; }

  std::unique_ptr<TensorReader> open(const Part& part, Role role) override;
  std::unique_ptr<RowReader> open_rows(const Part& part) override;
  std::string fingerprint() const override;
  std::vector<const File*> files() const override;

 private:
  Archive archive_;
};

}  // namespace abyssal::gguf
