// Engram's hash, and its tables wherever they are. tests/python has its logits.
#include <cstdlib>
#include <fstream>

#include "checkpoint/json.h"
#include "faulty_disk.h"
#include "model/engram/hash.h"
#include "model/shapes.h"
#include "tiny_engine.h"

namespace abyssal {
namespace {

TEST(EngramHash, AgreesWithThePublishedModels) {
  const char* data = std::getenv("ABYSSAL_TEST_DATA");
  if (data == nullptr) GTEST_SKIP() << "ABYSSAL_TEST_DATA is not set";
  const auto check = nlohmann::json::parse(
      std::ifstream(std::filesystem::path(data) / "configs/deepseek-v4.1-engram-check.json"));
  const EngramConfig config =
      parse_config(shape_config({"deepseek-v4.1-flash", {}}, false), "V4.1").engram;
  ASSERT_EQ(nlohmann::json(config.layers), check["layers"]);

  for (size_t layer = 0; const NgramHash& hash : ngram_hashes(config)) {
    EXPECT_EQ(nlohmann::json(hash.primes), check["primes"][layer]);
    EXPECT_EQ(hash.rows(), config.table_rows[layer]);
    std::vector<uint64_t> multipliers;
    for (const std::string digits : check["multipliers"][layer])
      multipliers.push_back(std::stoull(digits));
    EXPECT_EQ(hash.multipliers, multipliers);

    std::vector<int32_t> classes(config.longest - 1, config.pad);
    std::vector<int32_t> rows(config.rows_per_token());
    for (size_t position = 0; position < check["classes"].size(); ++position) {
      classes.push_back(check["classes"][position]);
      hash.find_rows(classes, rows.data());
      EXPECT_EQ(nlohmann::json(rows), check["rows"][position][layer]);
    }
    ++layer;
  }
}

class EngramTables : public testing::Test {
 protected:
  static Options on_disk() {
    Options options = serving(16, 40);
    options.memory = int64_t{1} << 40;
    return options;
  }

  TinyCheckpoint model{with_changes(kTinyV4Changes, kTinyV41Changes)};
  std::vector<Request> requests = {request_for(random_tokens(100, 1), 8),
                                   request_for(random_tokens(1, 2), 8)};
};

TEST_F(EngramTables, GiveTheSameBitsFromDiskAndFromRam) {
  Engine held = model.load(serving(16, 40));
  Engine streamed = model.load(on_disk());
  const MemoryPlan& plan = streamed.info().memory;
  EXPECT_EQ(plan.disk_tables, 2 * round_up(7000 * (40 + 2 + 4), 64));
  EXPECT_EQ(held.info().memory.disk_tables, 0);
  EXPECT_EQ(held.info().memory.total, plan.total + plan.disk_tables);
  const std::vector<Completion> expected = held.generate(requests);
  const std::vector<Completion> actual = streamed.generate(requests);
  for (const size_t i : {0, 1}) EXPECT_TRUE(agree(expected[i], actual[i]));
}

TEST_F(EngramTables, AFailedReadEndsOnlyItsStep) {
  Engine engine = model.load(on_disk());
  const Completion expected = model.load(on_disk()).generate({requests[0]})[0];
  for (const int sound_reads : {0, 300, 1000}) {
    {
      const FaultyDisk disk(FaultyDisk::Fault::kReadError, sound_reads);
      EXPECT_TRUE(fails_with("model.abyssal': Input/output error",
                             [&] { engine.generate({requests[0]}); }));
    }
    while (!engine.idle()) engine.step();
  }
  EXPECT_EQ(engine.failure(), "");
  EXPECT_TRUE(agree(expected, engine.generate({requests[0]})[0]));
}

}  // namespace
}  // namespace abyssal
