// Placing memory on a machine with several NUMA nodes.
#pragma once

#include <bitset>
#include <cstddef>
#include <filesystem>
#include <span>

namespace abyssal {

using NodeSet = std::bitset<1024>;

// The nodes that have both memory and processors which this thread may use. It is empty if there is
// only one, as for a pinned rank, or if the user has set a policy, as with numactl.
NodeSet nodes_to_interleave(const std::filesystem::path& root = "/");

// Any thread may read any weight or record, so their pages are dealt out to the nodes in turn.
// Otherwise the thread that touches them first would decide, and the kernel would go on moving
// them. Where the system forbids these calls, as containers may, they do nothing.
void interleave(std::span<std::byte> anonymous_memory,
                const NodeSet& nodes = nodes_to_interleave());

// The page cache follows the policy of the thread that fills it, which this sets for its lifetime.
class InterleavedReads {
 public:
  explicit InterleavedReads(const NodeSet& nodes);
  InterleavedReads(InterleavedReads&&) = delete;
  ~InterleavedReads();

 private:
  bool is_set_;
};

}  // namespace abyssal
