#pragma once

#include "weights/read_queue.h"
#include "weights/row_table.h"

namespace abyssal {

// A model's tables, and threads that look their rows up while the layers before them run. One
// thread at a time may use it.
class RowStore {
 public:
  RowStore(std::vector<RowTable> tables, int threads);
  ~RowStore();

  // Once in a pass for each table, which count in the plan's order.
  void request(int table, std::span<const int32_t> rows);
  // The values of those rows, end to end, until the next request. If they can't be read they are
  // zeros, so that ranks stay in step, and end_pass() throws.
  std::span<const float> await(int table);
  void end_pass();

  std::string failure() const { return failure_.reason(); }

 private:
  class Lookup;

  void collect();

  std::vector<std::unique_ptr<Lookup>> lookups_;
  std::vector<ReadQueue::Outcome> outcomes_;
  std::exception_ptr error_;  // The pass's first.
  ReadFailure failure_;
  ForkSafeQueue queue_;  // Last, so that its threads end first.
};

}  // namespace abyssal
