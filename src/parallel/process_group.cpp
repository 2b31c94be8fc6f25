#include "parallel/process_group.h"

#include <sched.h>
#include <sys/utsname.h>

#include "core/error.h"

namespace abyssal {
namespace {

std::string_view host_in(std::string_view place) { return place.substr(0, place.find(' ')); }

}  // namespace

ProcessGroup* group_of(const Options& options) {
  if (seat_of(options).ranks <= 1) return nullptr;
  auto* group = dynamic_cast<ProcessGroup*>(options.ranks.get());
  require(group != nullptr,
          "several ranks must come from join_mpi, and not from another subclass of Ranks");
  return group;
}

std::string whereabouts() {
  utsname names{};
  uname(&names);
  cpu_set_t allowed{};
  sched_getaffinity(0, sizeof allowed, &allowed);
  std::string place = names.nodename;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &allowed)) place += concat(' ', cpu);
  }
  return place;
}

Seat seat_among(const std::vector<std::string>& all, int rank) {
  Seat seat{rank, static_cast<int>(all.size()), 0, 0, 0};
  for (int other = 0; other < seat.ranks; ++other) {
    if (host_in(all[other]) != host_in(all[rank])) continue;
    seat.local_rank += other < rank ? 1 : 0;
    seat.local_ranks += 1;
    seat.core_sharers += all[other] == all[rank] ? 1 : 0;
  }
  return seat;
}

std::string name_among(const std::vector<std::string>& all, int rank) {
  if (all.empty()) return concat("rank ", rank);
  return concat("rank ", rank, " on ", host_in(all[rank]));
}

}  // namespace abyssal
