// Hyper-connections, and Engram's gate into them.
#include <cmath>

#include "check/cases.h"

namespace abyssal::check {
namespace {

// Rows may have gaps between them, but not within.
Tensor random_streams(Operands& make, int rows, int streams, int hidden) {
  return make.random(rows, 1, streams * hidden).split_heads(streams);
}

Case weigh_streams(int rows, int streams, int hidden, bool only_reads = false) {
  return [=](Backend& backend) {
    Operands make(backend);
    const StreamSpec spec{streams, 20, 1e-3F, 1e-2F};
    const int width = only_reads ? streams : spec.mix_width();
    const StreamWeights weights{
        make.random(width, 1, streams * hidden, 3 / std::sqrt(static_cast<float>(hidden))),
        make.random(1, 1, only_reads ? 1 : 3), make.random(1, 1, width, 3)};
    const Tensor mix = make.poisoned(rows, 1, width);
    backend.weigh_streams(random_streams(make, rows, streams, hidden), weights, spec, mix);
    return make.outcome(mix);
  };
}

Case read_streams(int rows, int streams, int hidden) {
  return [=](Backend& backend) {
    Operands make(backend);
    const Tensor all = random_streams(make, rows, streams, hidden);
    const Tensor out = make.poisoned(rows, 1, hidden);
    backend.read_streams(all, make.random(rows, 1, StreamSpec{streams}.mix_width()), out);
    return make.outcome(out);
  };
}

Case write_streams(int rows, int streams, int hidden) {
  return [=](Backend& backend) {
    Operands make(backend);
    const Tensor all = make.random(rows, 1, streams * hidden);
    const Tensor branch = make.random(rows, 1, hidden);
    backend.write_streams(branch, make.random(rows, 1, StreamSpec{streams}.mix_width()),
                          all.split_heads(streams));
    return make.outcome(all);
  };
}

Case recall(int rows, int streams, int hidden) {
  return [=](Backend& backend) {
    Operands make(backend);
    const Tensor all = make.random(rows, 1, streams * hidden);
    const Tensor memory = random_streams(make, rows, streams + 1, hidden);
    backend.recall(memory, make.random(streams, 1, hidden, 3), 1e-2F, all.split_heads(streams));
    return make.outcome(all);
  };
}

}  // namespace

void add_stream_operations(std::vector<Operation>& operations) {
  const auto add = [&](Operation operation) {
    operation.needs = optional_operation::kStreams;
    operations.push_back(std::move(operation));
  };
  add({"weigh_streams",
       kRounding,
       {weigh_streams(5, 4, 22), weigh_streams(1, 4, 4096), weigh_streams(39, 3, 301),
        weigh_streams(7, 4, 64, true), weigh_streams(2, kMaxStreams, 8)},
       false,
       {0}});
  add({"read_streams", kRounding, {read_streams(3, 4, 22), read_streams(37, 3, 301)}, false, {0}});
  add({"write_streams",
       kRounding,
       {write_streams(3, 4, 22), write_streams(37, 3, 301)},
       false,
       {0}});
  operations.push_back({"recall", kRounding, {recall(3, 4, 22), recall(9, 3, 301)}});
  operations.back().needs = optional_operation::kRecall;
  operations.back().quick_gpu_cases = {0};
}

}  // namespace abyssal::check
