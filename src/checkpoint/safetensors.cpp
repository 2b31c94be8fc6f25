#include "checkpoint/safetensors.h"

#include "checkpoint/json.h"
#include "checkpoint/mismatch.h"
#include "checkpoint/small_file.h"
#include "core/error.h"
#include "core/numbers.h"

namespace abyssal {
namespace {

constexpr int64_t kLengthBytes = 8;
constexpr int64_t kMaxExtent = int64_t{1} << 50;
constexpr const char* kMetadataKey = "__metadata__";

static_assert(std::endian::native == std::endian::little, "model files are little-endian");

TensorEntry read_entry(const Fields& fields, int64_t data_offset) {
  const std::vector<int64_t> span = fields.integers("data_offsets", 0, kMaxExtent);
  if (span.size() != 2 || span[0] > span[1]) fields.reject("data_offsets", "must be [begin, end]");
  TensorEntry entry{fields.text("dtype"), fields.integers("shape", 0, kMaxExtent),
                    data_offset + span[0], span[1] - span[0]};
  int64_t needed = element_bytes(entry.dtype);
  if (needed == 0) return entry;
  bool overflow = false;
  for (const int64_t extent : entry.shape)
    overflow |= __builtin_mul_overflow(needed, extent, &needed);
  if (overflow || needed != entry.bytes) {
    fields.reject("shape", concat("the tensor has ", entry.bytes, " bytes of ", entry.dtype));
  }
  return entry;
}

}  // namespace

int element_bytes(const std::string& dtype) {
  if (dtype == "I64") return 8;
  if (dtype == "F32" || dtype == "I32") return 4;
  if (dtype == "BF16" || dtype == "F16") return 2;
  return dtype == "F8_E4M3" || dtype == "F8_E8M0" || dtype == "I8" || dtype == "U8" ? 1 : 0;
}

Safetensors::Safetensors(const std::filesystem::path& path, File::Mode mode) : file_(path, mode) {
  refuse_lfs_pointer(file_);
  uint64_t length = 0;
  file_.read(0, std::as_writable_bytes(std::span(&length, 1)));
  require(length <= kMaxSmallFileBytes, file_.name(),
          " is not a safetensors file, or its header is over ", format_bytes(kMaxSmallFileBytes));
  const int64_t size = file_.size();
  const int64_t data_offset = kLengthBytes + static_cast<int64_t>(length);
  require(data_offset <= size, file_.name(), " is truncated inside its header");

  const std::string origin = "the header of " + file_.name();
  const nlohmann::json header =
      parse_json_object(file_.read_text(kLengthBytes, data_offset - kLengthBytes), origin);
  const Fields fields(header, origin);
  int64_t end = 0;
  for (const auto& [name, value] : header.items()) {
    if (name == kMetadataKey) continue;
    const TensorEntry& entry = tensors_[name] = read_entry(fields.object(name), data_offset);
    end = std::max(end, entry.offset + entry.bytes);
  }
  require(end <= size, file_.name(), " is truncated: it has ", size, " bytes of ", end);

  if (!fields.has(kMetadataKey)) return;
  const Fields metadata = fields.object(kMetadataKey);
  for (const auto& [key, value] : metadata.json().items()) {
    if (value.is_string()) metadata_[key] = value.get<std::string>();
  }
}

const TensorEntry& Safetensors::tensor(const std::string& name) const {
  const auto found = tensors_.find(name);
  if (found == tensors_.end()) throw TensorMismatch(file_.name(), " has no tensor ", quote(name));
  return found->second;
}

std::string Safetensors::metadata(const std::string& key) const {
  const auto found = metadata_.find(key);
  return found == metadata_.end() ? "" : found->second;
}

std::string safetensors_header(const std::map<std::string, TensorEntry>& tensors,
                               const std::map<std::string, std::string>& metadata) {
  nlohmann::json header;
  header[kMetadataKey] = metadata;
  for (const auto& [name, entry] : tensors) {
    header[name] = {{"dtype", entry.dtype},
                    {"shape", entry.shape},
                    {"data_offsets", {entry.offset, entry.offset + entry.bytes}}};
  }
  std::string bytes = std::string(kLengthBytes, '\0') + header.dump();
  bytes.resize(round_up(bytes.size(), 4096), ' ');
  store<uint64_t>(reinterpret_cast<std::byte*>(bytes.data()), 0, bytes.size() - kLengthBytes);
  return bytes;
}

}  // namespace abyssal
