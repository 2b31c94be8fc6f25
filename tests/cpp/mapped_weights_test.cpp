// What must happen at an exact moment. tests/python/test_damaged_weights.py has the rest.
#include <future>

#include "core/mapped_file.h"
#include "load/model_files.h"
#include "model/sharding.h"
#include "tiny_engine.h"
#include "weights/converted.h"
#include "weights/cutter.h"
#include "weights/parallel_loader.h"

namespace abyssal {
namespace {

void flip_byte(const std::filesystem::path& path, int64_t offset) {
  File file(path, File::Mode::kUpdate);
  std::byte byte{};
  file.read(offset, {&byte, 1});
  byte = ~byte;
  file.write(offset, {&byte, 1});
}

TEST(MappedFiles, OneThatIsTruncatedReadsAsZerosOnEveryThreadAndSparesTheOthers) {
  constexpr int kBytes = 1 << 20;
  const TemporaryFolder folder;
  for (const char* name : {"cut", "whole"}) folder.write(name, std::string(kBytes, 'x'));
  const MappedFile cut{File(folder.path() / "cut")};
  const MappedFile whole{File(folder.path() / "whole")};
  std::filesystem::resize_file(folder.path() / "cut", 0);
  EXPECT_FALSE(cut.is_lost());
  ThreadPool(4).run(16, [&](int task, int) {
    EXPECT_EQ(cut.data()[int64_t{task} * (kBytes / 16)], std::byte{0});
  });
  EXPECT_TRUE(cut.is_lost());
  EXPECT_EQ(whole.data()[kBytes - 1], std::byte{'x'});
  EXPECT_FALSE(whole.is_lost());
}

// The model's logits are sampled before the draft layer runs, so a constraint is inside the step.
TEST(MappedFiles, AStepDuringWhichTheFileChangesGivesNoToken) {
  for (const bool truncates : {true, false}) {
    const TinyCheckpoint model;
    const std::filesystem::path path = model.path() / kConvertedFile;
    // So that the write shows on a coarse clock too.
    last_write_time(path, last_write_time(path) - std::chrono::hours(1));
    Options options = serving(8, 256);
    options.threads = 3;
    Engine engine = model.load(options);
    Request request = request_for(random_tokens(5, 1), 4);
    request.constraint = [&](std::span<const Token>, std::span<uint32_t> allowed) {
      std::ranges::fill(allowed, 1);
      truncates ? resize_file(path, 0) : flip_byte(path, 50000);
    };
    engine.submit(request);
    engine.submit(request_for(random_tokens(200, 2), 4));
    auto watcher = std::async(std::launch::async, [&] { return engine.failure(); });
    EXPECT_TRUE(fails_with("model.abyssal' was changed", [&] { engine.step(); }));
    watcher.get();
    const std::vector<Event> events = engine.step();
    ASSERT_EQ(events.size(), 2);
    for (const Event& event : events) {
      EXPECT_FALSE(event.token);
      EXPECT_EQ(event.error, engine.failure());
    }
    EXPECT_TRUE(engine.idle());
  }
}

TEST(MappedFiles, OneThatIsTruncatedWhileItLoadsIsRefused) {
  const TinyCheckpoint model;
  const auto truncate = [&](int64_t, int64_t) { resize_file(model.path() / kConvertedFile, 0); };
  EXPECT_TRUE(fails_with("model.abyssal' was changed",
                         [&] { Engine(model.path(), serving(2, 64), truncate); }));
}

TEST(MappedFiles, AReaderLearnsHowMuchAnotherKeepsMapped) {
  const TinyCheckpoint model;
  const File file(model.path() / kConvertedFile);
  {
    const Engine engine = model.load(serving(2, 64));
    EXPECT_EQ(file.mapped_by_another(), engine.info().memory.weights);
  }
  EXPECT_EQ(file.mapped_by_another(), 0);
}

TEST(CheckedFiles, ARankChecksThePiecesOfItsShardAndNoOthers) {
  const TinyCheckpoint model(R"({"vocab_size": 4096})");
  const auto cut_head = [&](int rank) {
    const ModelFiles files(model.path(), Settings(), ModelFiles::Need::kWeights);
    const WeightPlan plan = shard_weights(files.weights, files.config, {rank, 2});
    const CheckedFile file(*files.converted);
    const auto role_of = [](const PlannedWeight& weight) { return weight.spec.role; };
    const PlannedWeight& head = *std::ranges::find(plan.weights, Role::kHead, role_of);
    ParallelLoader(cutting_from(file), 2, ReadBuffer::Way::kCached)
        .load(head, Mapping(head.bytes()).data());
    return head.shard.whole_offset;
  };
  flip_byte(model.path() / kConvertedFile, cut_head(0) + kPieceBytes);
  EXPECT_TRUE(fails_with("is damaged", [&] { cut_head(0); }));
  EXPECT_NO_THROW(cut_head(1));
}

}  // namespace
}  // namespace abyssal
