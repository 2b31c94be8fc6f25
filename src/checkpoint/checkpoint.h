#pragma once

#include <filesystem>
#include <map>
#include <unordered_map>

#include "checkpoint/safetensors.h"
#include "checkpoint/storage.h"
#include "checkpoint/weight_source.h"

namespace abyssal {

// A published folder of safetensors. A shard is opened when a tensor in it is first asked for, so
// whatever the model doesn't use, such as a vision tower, is never looked at. Values are read and
// not mapped, which keeps the source out of the process's memory.
class Checkpoint final : public WeightSource {
 public:
  // `token_classes`: what it gives as kTokenClasses.
  Checkpoint(std::filesystem::path folder, StorageConfig storage,
             std::vector<int32_t> token_classes = {});

  std::unique_ptr<TensorReader> open(const Part& part, Role role) override;
  std::unique_ptr<RowReader> open_rows(const Part& part) override;
  std::string fingerprint() const override;
  std::vector<const File*> files() const override;

 private:
  void read_index(const std::filesystem::path& path);
  std::string name_on_disk(const Part& part) const;
  std::string scales_of(const std::string& name) const;
  const Safetensors& shard_named(const std::string& name);
  const Safetensors& shard_with(const std::string& tensor);

  std::filesystem::path folder_;
  StorageConfig storage_;
  std::vector<int32_t> token_classes_;
  std::string listing_;  // The file that lists the tensors, for messages.
  std::unordered_map<std::string, std::string> shard_of_;
  std::map<std::string, Safetensors> shards_;
};

}  // namespace abyssal
