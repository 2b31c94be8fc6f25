#include "load/identity.h"

#include <map>

#include "core/checksum.h"
#include "core/error.h"
#include "core/sha256.h"
#include "formats/names.h"
#include "model/attention/kind.h"

namespace abyssal {
namespace {

constexpr int64_t kMostBytesReadWhole = 64 << 20;

// Of so many evenly spread pieces.
uint64_t checksum_of_pieces(const File& file, int64_t pieces, int64_t piece_bytes) {
  const int64_t size = file.size();
  const int64_t stride = std::max(size / pieces, piece_bytes);
  std::vector<std::byte> piece;
  uint64_t sum = 0;
  for (int64_t offset = 0; offset < size; offset += stride) {
    piece.resize(std::min(piece_bytes, size - offset));
    file.read(offset, piece);
    sum = checksum(piece, sum);
  }
  return sum;
}

// A small model is known by its contents, and a large one by what the file system knows of its
// files. The samples are for file systems that make that up.
std::string identity_of_weights(const ModelFiles& files) {
  if (files.is_shape()) return concat("random ", version(), '\n');
  const std::vector<const File*> opened =
      files.converted ? std::vector{&files.converted->file()} : files.source->files();
  require(!opened.empty(), "internal error: the model's weights have no files");
  int64_t bytes = 0;
  for (const File* file : opened) bytes += file->size();
  std::string text;
  for (const File* file : opened) {
    text += bytes <= kMostBytesReadWhole
                ? concat("contents ", checksum_of_pieces(*file, kMostBytesReadWhole, 1 << 20), '\n')
                : concat("file ", file->identity(), checksum_of_pieces(*file, 8, 4096), '\n');
  }
  return text;
}

}  // namespace

std::string identity_of(const ModelFiles& files, const LoadPlan& plan, const Device& device) {
  std::string text = concat("config ", to_hex(sha256(files.config_text)), '\n',
                            identity_of_weights(files), "weights ", plan.weights.label, '\n');
  if (!files.token_classes.empty())
    text += concat("classes ", checksum(std::as_bytes(std::span(files.token_classes))), '\n');
  std::map<std::string, int64_t> elements;
  for (const PlannedWeight& weight : plan.weights.weights)
    elements[std::string(name_of(weight.layout.format))] += weight.elements();
  for (const auto& [format, count] : elements) text += concat(format, ' ', count, '\n');
  // Kernels that must be asked for by name, since they lose precision.
  const Capabilities& kernels = device.capabilities();
  if (kernels.rounding.products || kernels.name == "kleidiai")
    text += concat("kernels ", kernels.name, '\n');

  for (int layer = 0; layer < plan.config.all_layers(); ++layer) {
    for (const RecordSpec& cache : plan.config.attention->caches(layer, plan.cache_format)) {
      text += concat("cache ", layer, ' ', name_of(cache.format));
      for (const int64_t number : std::initializer_list<int64_t>{
               static_cast<int>(cache.kind), cache.groups, cache.first_width, cache.second_width,
               cache.ratio, cache.window, cache.page_records(), device.record_bytes(cache)})
        text += concat(' ', number);
      text += '\n';
    }
  }
  return text;
}

}  // namespace abyssal
