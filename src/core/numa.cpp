#include "core/numa.h"

#include <linux/mempolicy.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <fstream>

#include "core/error.h"

namespace abyssal {
namespace {

constexpr size_t kNodeBits = NodeSet().size() + 1;  // The kernel reads one fewer than it is told.
static_assert(sizeof(NodeSet) * 8 == NodeSet().size() && CPU_SETSIZE <= NodeSet().size());

// A list such as "0-3,8".
NodeSet read_list(const std::filesystem::path& path) {
  NodeSet listed;
  std::ifstream file(path);
  for (size_t first = 0; file >> first; file.ignore()) {
    size_t last = first;
    if (file.peek() == '-') file.ignore() >> last;
    for (size_t i = first; i <= last && i < listed.size(); ++i) listed.set(i);
  }
  return listed;
}

}  // namespace

NodeSet nodes_to_interleave(const std::filesystem::path& root) {
  const std::filesystem::path folder = root / "sys/devices/system/node";
  NodeSet nodes = read_list(folder / "has_memory");
  int policy = MPOL_DEFAULT;
  if (nodes.count() > 1) syscall(SYS_get_mempolicy, &policy, nullptr, 0, nullptr, 0);
  if (nodes.count() < 2 || policy != MPOL_DEFAULT) return {};

  NodeSet allowed;
  sched_getaffinity(0, sizeof allowed, reinterpret_cast<cpu_set_t*>(&allowed));
  for (size_t node = 0; node < nodes.size(); ++node) {
    if (nodes[node] && (read_list(folder / concat("node", node, "/cpulist")) & allowed).none())
      nodes.reset(node);
  }
  return nodes.count() > 1 ? nodes : NodeSet();
}

void interleave(std::span<std::byte> anonymous_memory, const NodeSet& nodes) {
  if (nodes.none()) return;
  syscall(SYS_mbind, anonymous_memory.data(), anonymous_memory.size(), MPOL_INTERLEAVE, &nodes,
          kNodeBits, 0);
}

InterleavedReads::InterleavedReads(const NodeSet& nodes)
    : is_set_(nodes.any() && syscall(SYS_set_mempolicy, MPOL_INTERLEAVE, &nodes, kNodeBits) == 0) {}

InterleavedReads::~InterleavedReads() {
  if (is_set_) syscall(SYS_set_mempolicy, MPOL_DEFAULT, nullptr, 0);
}

}  // namespace abyssal
