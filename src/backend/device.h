// What a device holds: memory, weights, KV caches and the batch. The load plan sees only this.
#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "abyssal/info.h"
#include "backend/offload_plan.h"
#include "backend/operations.h"
#include "parallel/communicator.h"

namespace abyssal {

class Backend;
class ProcessGroup;

struct Capabilities {
  std::string name;                               // Such as "avx2" or "cuda sm90".
  bool (*multiplies)(WeightFormat format);        // Whether it runs weights of that format.
  std::vector<std::string_view> operations = {};  // The optional ones that it has.
  Rounding rounding = {};
  bool offloads = false;  // Routed experts can stay in RAM. See Device::offload_to().
  // If it has rows, tensors go on past the prepared batch with rows that belong to no sequence.
  StaticShapes static_shapes = {};

  bool has(std::string_view operation) const {
    return std::ranges::find(operations, operation) != operations.end();
  }
};

class Device {
 public:
  virtual ~Device() = default;

  virtual const Capabilities& capabilities() const = 0;
  virtual Operations& operations() = 0;

  // For planning.

  // The free bytes of a device with memory of its own. It copies what it loads.
  virtual std::optional<int64_t> own_memory() const { return {}; }
  // Of one record in all groups. A page has spec.page_records() of them.
  virtual int64_t record_bytes(const RecordSpec& spec) const = 0;
  virtual int64_t scratch_bytes(const Limits& limits) const = 0;

  // Memory. Not for use inside a forward pass.

  virtual std::unique_ptr<Buffer> allocate(int64_t bytes) = 0;  // Zeros.
  virtual void upload(std::span<const std::byte> host, void* device) = 0;
  virtual void download(const void* device, std::span<std::byte> host) = 0;
  // Without memory of its own, the result points into `matrix`, whose bytes must outlive it.
  virtual std::unique_ptr<Matrix> load(const PackedMatrix& matrix) = 0;
  // For a matrix whose results are ranked, and so must stay float32 whatever its format.
  virtual std::unique_ptr<Matrix> load_precise(const PackedMatrix& matrix) { return load(matrix); }
  // For a routed expert's that stays in RAM or on disk. The result points into `matrix`.
  virtual std::unique_ptr<Matrix> load_for_cpu(const PackedMatrix& matrix) { return load(matrix); }
  // What it needs to find a layer's experts by their numbers, if anything. They must outlive it.
  virtual std::unique_ptr<Buffer> list_experts(std::span<const Mlp> /*experts*/) { return {}; }
  virtual std::unique_ptr<KvCache> make_cache(const RecordSpec& spec, int pages) = 0;
  // Makes the scratch for every call within these limits.
  virtual void reserve(const Limits& limits) = 0;
  // Before reserve(): gives it the CPU's back end, for experts in RAM.
  virtual void offload_to(std::unique_ptr<Backend> host, const OffloadPlan& plan) = 0;
  virtual void finish_loading() {}                           // After the last weight.
  virtual ExpertShares expert_shares() const { return {}; }  // From any thread.
  // Joins it to the other ranks' devices. The result must outlive neither it nor the group.
  virtual std::unique_ptr<Communicator> connect(ProcessGroup& group) = 0;

  // Batches.

  // Takes in the positions and page tables that operations on a KV cache refer to. The batch must
  // stay as it is until the last of them has run.
  virtual void prepare(const Batch& batch) = 0;
  // After that, for each of the model's own passes: hot experts may change.
  virtual void start_step(int /*rows*/) {}
  // A device that replays graphs extends the prepared batch to one of a few sizes, with rows that
  // belong to no sequence, and returns that size. Others return 0.
  virtual int pad() { return 0; }
  // Runs a pass over the padded batch, or repeats the operations of an earlier one that had the
  // same key and size. So those must depend on nothing else, and span all segments.
  virtual void run_graph(int /*key*/, const std::function<void()>& pass) { pass(); }
  // While this is off, run_graph() runs every pass anew. All ranks must set it alike.
  virtual void allow_graphs(bool /*allowed*/) {}
  // While this is on, operations on a KV cache also try every shape that other batches could need.
  virtual void set_warming(bool /*on*/) {}
  // Waits for all operations so far, as download() does.
  virtual void synchronize() {}
};

// A contiguous tensor together with its memory.
template <typename T>
class Owned {
 public:
  Owned() = default;
  Owned(Device& device, int rows, int width)
      : buffer_(device.allocate(int64_t{rows} * width * sizeof(T))),
        view_(View<T>::contiguous(static_cast<T*>(buffer_->data()), rows, width)) {}

  View<T> view() const { return view_; }
  View<T> first_rows(int count) const { return view_.first_rows(count); }

 private:
  std::unique_ptr<Buffer> buffer_;
  View<T> view_;
};

// The contents of a contiguous tensor.
template <typename T>
std::vector<T> download(Device& device, View<T> tensor) {
  std::vector<T> host(tensor.rows * tensor.row_stride);
  device.download(tensor.data, std::as_writable_bytes(std::span(host)));
  return host;
}

// Fills the start of a contiguous tensor.
template <typename T>
void upload(Device& device, const std::vector<T>& host, View<T> tensor) {
  device.upload(std::as_bytes(std::span(host)), tensor.data);
}

}  // namespace abyssal
