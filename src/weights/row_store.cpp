#include "weights/row_store.h"

#include <utility>

namespace abyssal {

// One table's request. A unit is a row.
class RowStore::Lookup final : public WeightReader {
 public:
  explicit Lookup(RowTable table) : table(std::move(table)) {}

  int units() const override { return static_cast<int>(rows.size()); }
  // A row costs a block of the disk, and its scales another. So a thread takes 128 at once.
  int64_t unit_bytes() const override { return 2 * kDiskBlockBytes; }

  void read(Range units, ReaderScratch& /*scratch*/, std::byte* out) const override {
    table.look_up(std::span(rows).subspan(units.first, units.count),
                  reinterpret_cast<float*>(out) + int64_t{units.first} * table.columns());
  }

  RowTable table;
  std::vector<int32_t> rows;
  std::vector<float> values;
  bool is_under_way = false;
};

// Each thread keeps many reads under way, so a few keep up with many that compute.
RowStore::RowStore(std::vector<RowTable> tables, int threads)
    : queue_(static_cast<int>(tables.size()), std::clamp(threads / 4, 2, 8)) {
  for (RowTable& table : tables) lookups_.push_back(std::make_unique<Lookup>(std::move(table)));
}

RowStore::~RowStore() = default;

void RowStore::request(int table, std::span<const int32_t> rows) {
  await(table);
  Lookup& lookup = *lookups_[table];
  lookup.rows.assign(rows.begin(), rows.end());
  lookup.values.resize(rows.size() * lookup.table.columns());
  const ReadQueue::Target target{&lookup, reinterpret_cast<std::byte*>(lookup.values.data())};
  queue_.get().add(table, {&target, 1}, false);
  lookup.is_under_way = true;
}

std::span<const float> RowStore::await(int table) {
  while (lookups_[table]->is_under_way) collect();
  return lookups_[table]->values;
}

void RowStore::collect() {
  queue_.get().collect(outcomes_, true);
  for (const auto& [table, is_whole, error] : outcomes_) {
    Lookup& lookup = *lookups_[table];
    lookup.is_under_way = false;
    if (!is_whole) std::ranges::fill(lookup.values, 0.0F);
    if (!error_) error_ = error;
  }
}

void RowStore::end_pass() {
  queue_.get().drop_all();
  for (int table = 0; table < std::ssize(lookups_); ++table) await(table);
  failure_.rethrow(std::exchange(error_, nullptr));
}

}  // namespace abyssal
