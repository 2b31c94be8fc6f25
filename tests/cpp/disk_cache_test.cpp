// The prompt cache on disk. Chunks are one page of 64 tokens, so no bit of a reply depends on how
// much of its prompt was restored.
#include <fcntl.h>
#include <sys/file.h>
#include <sys/wait.h>

#include <csignal>
#include <future>
#include <random>
#include <thread>

#include "core/sha256.h"
#include "engine/disk/entry.h"
#include "faulty_disk.h"
#include "tiny_engine.h"

namespace abyssal {
namespace {

class DiskCache : public testing::Test {
 protected:
  using Path = std::filesystem::path;

  explicit DiskCache(const std::string& changes = "{}") : model(changes) {}

  Options options(int pages = 32) const {
    Options options = serving(pages, 64);
    options.disk_cache = folder.path();
    return options;
  }

  // In a process's whole life, as it were.
  Completion answer(const Request& request, const Options& options) const {
    return model.load(options).generate({request})[0];
  }
  Completion answer(const Request& request) const { return answer(request, options()); }
  Completion computed(const Request& request) const { return answer(request, serving(80, 64)); }

  Path files() const { return folder.path() / "abyssal-prompts"; }

  // In order of their pages.
  std::vector<Path> entries(const std::string& ending = ".page") const {
    std::vector<Path> found;
    for (const Path& path : std::filesystem::directory_iterator(files()))
      if (path.extension() == ending) found.push_back(path);
    std::ranges::sort(found);
    return found;
  }

  int64_t stored_bytes() const {
    int64_t bytes = 0;
    for (const Path& path : entries()) bytes += static_cast<int64_t>(file_size(path));
    return bytes;
  }

  // With a bound of so many pages and a half. It leaves the folder empty.
  Options bounded(int pages) const {
    answer(prompt_of(1, 999));
    Options small = options();
    small.disk_cache_size = stored_bytes() * (2 * pages + 1) / 2;
    remove_all(files());
    return small;
  }

  static Request prompt_of(int pages, int seed) {
    return request_for(random_tokens(64 * pages + 5, seed), 4, seed);
  }

  static void flip_a_bit(const Path& path, int64_t offset) {
    std::fstream file(path, std::ios::in | std::ios::out | std::ios::binary);
    const int byte = file.seekg(offset).get();
    file.seekp(offset).put(static_cast<char>(byte ^ 1));
  }

  TinyCheckpoint model;
  TemporaryFolder folder;
};

class DiskCacheV4 : public DiskCache {
 protected:
  DiskCacheV4() : DiskCache(kTinyV4Changes) {}
};

using DiskCacheThreads = DiskCacheV4;

struct DiskKind {
  const char* name;
  std::string changes;
  const char* cache;
};

class DiskCacheKinds : public DiskCache, public testing::WithParamInterface<DiskKind> {
 protected:
  DiskCacheKinds() : DiskCache(GetParam().changes) {}
};

// The drafts that are checked show the draft layer's entries, which no logit does.
TEST_P(DiskCacheKinds, ARestartGivesTheBitsOfTheCacheInRam) {
  Options kept = options();
  kept.cache = GetParam().cache;
  const Request request = request_for(random_tokens(530, 1), 24);
  Completion from_ram;
  {
    Engine engine = model.load(kept);
    EXPECT_EQ(engine.generate({request})[0].cached_tokens, 0);
    from_ram = engine.generate({request})[0];
  }
  Engine engine = model.load(kept);
  const Completion restored = engine.generate({request})[0];
  EXPECT_EQ(restored.cached_tokens, 512);
  EXPECT_TRUE(agree(from_ram, restored));
  ASSERT_EQ(restored.drafts.size(), from_ram.drafts.size());
  for (size_t i = 0; i < restored.drafts.size(); ++i) {
    EXPECT_EQ(restored.drafts[i].checked, from_ram.drafts[i].checked);
    EXPECT_EQ(restored.drafts[i].accepted, from_ram.drafts[i].accepted);
  }
  EXPECT_TRUE(agree(from_ram, engine.generate({request})[0]));
  engine.flush_disk_cache();
  EXPECT_EQ(engine.disk_cache_totals().restored_tokens, 512);
  EXPECT_EQ(engine.disk_cache_totals().written_bytes, 0);
  EXPECT_EQ(engine.occupancy().used_pages, 0);
}

INSTANTIATE_TEST_SUITE_P(
    , DiskCacheKinds,
    testing::Values(DiskKind{"sparse", "{}", "f32"}, DiskKind{"sparse_fp8", "{}", "fp8"},
                    DiskKind{"latent", R"({"model_type": "deepseek_v3"})", "bf16"},
                    DiskKind{"compressed", kTinyV4Changes, "f32"},
                    DiskKind{"shared", with_changes(kTinyV4Changes, kTinyV41Changes), "bf16"},
                    DiskKind{"compressed_q8_wide",
                             with_changes(kTinyV4Changes, R"({"sliding_window": 300})"), "q8"}),
    [](const auto& each) { return std::string(each.param.name); });

TEST_F(DiskCache, OutlivesEviction) {
  Engine engine = model.load(options(5));
  const std::vector<Completion> first = engine.generate({prompt_of(4, 1), prompt_of(4, 2)});
  engine.flush_disk_cache();
  for (const int seed : {1, 2}) {
    const Completion again = engine.generate({prompt_of(4, seed)})[0];
    EXPECT_EQ(again.cached_tokens, 256);
    EXPECT_TRUE(agree(first[seed - 1], again));
  }
  EXPECT_EQ(engine.disk_cache_totals().restored_tokens, 512);
}

TEST_F(DiskCache, MatchesOnlyTheSameTokensSaltAndFormats) {
  Request request = prompt_of(3, 1);
  request.cache_salt = "ours";
  answer(request);
  Request other = request;
  other.cache_salt = "";
  EXPECT_EQ(answer(other).cached_tokens, 0);
  other = request;
  other.prompt[128] ^= 1;  // The draft layer's last entry of the page before depends on it.
  EXPECT_EQ(answer(other).cached_tokens, 64);
  other = request;
  other.prompt_logprobs = 0;
  EXPECT_EQ(answer(other).cached_tokens, 0);

  Options changed = options();
  changed.cache = "bf16";
  EXPECT_EQ(answer(request, changed).cached_tokens, 0);
  changed = options();
  changed.draft_tokens = 0;
  EXPECT_EQ(answer(request, changed).cached_tokens, 0);
  const TinyCheckpoint turned(R"({"rope_theta": 5000})");
  EXPECT_EQ(turned.load(options()).generate({request})[0].cached_tokens, 0);

  changed = options(8);
  changed.threads = 2;
  changed.prefill_chunk = 100;
  EXPECT_EQ(answer(request, changed).cached_tokens, 192);
}

TEST_F(DiskCache, ADamagedEntryIsAMissAndIsWrittenAnew) {
  const Request request = prompt_of(4, 1);
  const Completion expected = answer(request);
  const std::vector<Path> pages = entries();
  ASSERT_EQ(pages.size(), 4);
  const auto size = static_cast<int64_t>(file_size(pages[0]));
  std::mt19937 random(1);
  std::vector<std::function<void(const Path&)>> harms = {
      [&](const Path& path) { flip_a_bit(path, 64 + random() % (size - 4160)); },
      [&](const Path& path) { resize_file(path, random() % size); },
      [&](const Path& path) { resize_file(path, 0); },
      [&](const Path& path) { resize_file(path, size + 4096); },
      [&](const Path& path) { remove(path); },
      [&](const Path& path) {
        remove(path);
        copy_file(pages[path == pages[0] ? 1 : 0], path);
      }};
  for (const int field : {0, 8, 12, 16, 24, 63})
    harms.emplace_back([field](const Path& path) { flip_a_bit(path, field); });
  for (const auto& harm : harms) {
    const size_t page = random() % pages.size();
    harm(pages[page]);
    const Completion actual = answer(request);
    EXPECT_EQ(actual.cached_tokens, 64 * page);
    EXPECT_TRUE(agree(expected, actual));
  }

  for (const int page : {1, 3}) flip_a_bit(pages[page], 100);
  Engine engine = model.load(options());
  engine.generate({request});
  engine.flush_disk_cache();
  EXPECT_EQ(engine.disk_cache_totals().damaged_entries, 2);
  EXPECT_EQ(answer(request).cached_tokens, 256);
}

TEST_F(DiskCache, AFaultyDiskCostsOnlyTheCache) {
  using enum FaultyDisk::Fault;
  const Request request = prompt_of(4, 1);
  const Completion expected = computed(request);
  {
    Engine engine = model.load(options());
    const FaultyDisk full(kFull, 4);  // Each entry takes two writes.
    EXPECT_TRUE(agree(expected, engine.generate({request})[0]));
    engine.flush_disk_cache();
    EXPECT_GE(engine.disk_cache_totals().failed_writes, 2);
    EXPECT_EQ(entries().size(), 2);
    EXPECT_FALSE(exists(files() / "incoming"));
  }
  EXPECT_EQ(answer(request).cached_tokens, 128);
  for (const auto& [fault, cached] : {std::pair(kNoDirectReads, 256), {kReadError, 0}}) {
    Engine engine = model.load(options());
    const FaultyDisk faulty(fault);
    const Completion actual = engine.generate({request})[0];
    EXPECT_EQ(actual.cached_tokens, cached);
    EXPECT_TRUE(agree(expected, actual));
  }
}

// Another process holds the writers' lock, which is as a disk that doesn't answer.
TEST_F(DiskCache, NoStepWaitsForAWriteAndEvictedPagesAreKeptForIt) {
  Engine engine = model.load(options(4));
  const int usage = open((files() / "usage").c_str(), O_RDWR | O_CREAT, 0600);
  ASSERT_EQ(flock(usage, LOCK_EX), 0);
  const std::vector<Completion> first = engine.generate({prompt_of(2, 1), prompt_of(3, 2)});
  EXPECT_EQ(engine.disk_cache_totals().written_bytes, 0);
  close(usage);
  engine.flush_disk_cache();
  const Completion again = answer(prompt_of(2, 1));
  EXPECT_EQ(again.cached_tokens, 128);
  EXPECT_TRUE(agree(first[0], again));
}

TEST_F(DiskCache, OthersDecodeDuringARestore) {
  answer(prompt_of(4, 1));
  Engine engine = model.load(options());
  const RequestId decoding = engine.submit(request_for({1, 2, 3}, 20));
  engine.step();
  engine.submit(prompt_of(4, 1));
  const std::vector<Event> events = engine.step();
  ASSERT_FALSE(events.empty());
  for (const Event& event : events) EXPECT_EQ(event.request, decoding);
  EXPECT_EQ(engine.occupancy().running, 2);
}

TEST_F(DiskCache, TheLeastRecentlyUsedLeavesFirstAndFromItsEnd) {
  const Options small = bounded(7);
  for (const int seed : {1, 2, 1}) answer(prompt_of(3, seed), small);
  folder.write("abyssal-prompts/000000-notes.page", "not ours");
  folder.write("beside.page", "nor this");
  answer(prompt_of(3, 3), small);
  EXPECT_TRUE(remove(files() / "000000-notes.page"));
  EXPECT_TRUE(exists(folder.path() / "beside.page"));
  EXPECT_LE(stored_bytes(), *small.disk_cache_size);
  for (const auto& [seed, cached] : {std::pair(3, 192), {1, 192}, {2, 64}})
    EXPECT_EQ(answer(prompt_of(3, seed)).cached_tokens, cached) << seed;
}

TEST_F(DiskCache, APromptLargerThanTheBoundKeepsItsStart) {
  const Options small = bounded(3);
  answer(prompt_of(2, 1), small);
  for (const int cached : {0, 192, 192})
    EXPECT_EQ(answer(prompt_of(6, 2), small).cached_tokens, cached);
  EXPECT_LE(stored_bytes(), *small.disk_cache_size);
}

TEST_F(DiskCache, TwoEnginesKeepToOneBound) {
  const Options small = bounded(9);
  const auto serve = [&](int first) {
    Engine engine = model.load(small);
    for (int seed = first; seed < first + 6; ++seed)
      EXPECT_TRUE(agree(computed(prompt_of(2, seed)), engine.generate({prompt_of(2, seed)})[0]));
  };
  auto other = std::async(std::launch::async, serve, 3);
  serve(1);
  other.get();
  EXPECT_LE(stored_bytes(), *small.disk_cache_size);
  EXPECT_GE(entries().size(), 8);
}

TEST_F(DiskCache, ItsFilesArePrivateAndItsFolderMayBeDeleted) {
  using std::filesystem::perms;
  Engine engine = model.load(options());
  remove_all(files());
  engine.generate({prompt_of(1, 1)});
  engine.flush_disk_cache();
  EXPECT_EQ(status(files()).permissions(), perms::owner_all);
  EXPECT_EQ(status(entries().at(0)).permissions(), perms::owner_read | perms::owner_write);
  permissions(files(), perms::all);
  EXPECT_TRUE(fails_with("other users have access", [&] { model.load(options()); }));
}

TEST_F(DiskCache, KillsAtRandomMomentsChangeNoAnswer) {
  const Options small = bounded(10);
  std::vector<Completion> expected(4);
  for (int seed = 0; seed < 4; ++seed) expected[seed] = computed(prompt_of(3, seed));
  std::mt19937 random(1);
  int restored = 0;
  for (int round = 0; round < 12; ++round) {
    std::array<int, 2> ready{};
    ASSERT_EQ(pipe(ready.data()), 0);
    const pid_t child = fork();
    ASSERT_GE(child, 0);
    if (child == 0) {
      Engine engine = model.load(small);
      close(ready[1]);
      for (int turn = round; turn < round + 1000; ++turn) {
        engine.generate({prompt_of(3, turn % 4)});
        engine.logits(std::vector{1});  // Which empties the cache in RAM.
      }
      _exit(0);
    }
    close(ready[1]);
    EXPECT_EQ(read(ready[0], &ready[1], 1), 0);
    close(ready[0]);
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 30'000));
    kill(child, SIGKILL);
    int status = 0;
    waitpid(child, &status, 0);
    EXPECT_TRUE(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);

    EXPECT_LE(stored_bytes(), *small.disk_cache_size);
    Engine engine = model.load(small);
    const Completion actual = engine.generate({prompt_of(3, round % 4)})[0];
    EXPECT_TRUE(agree(expected[round % 4], actual));
    EXPECT_EQ(engine.disk_cache_totals().damaged_entries, 0);
    restored += actual.cached_tokens;
  }
  EXPECT_GT(restored, 0);
}

TEST_F(DiskCacheV4, ANextTurnResumesAfterTheReplyOrElseAfterThePrompt) {
  const Request first = request_for(random_tokens(500, 1), 20);
  const std::vector<Token> so_far = joined(first.prompt, answer(first).token_ids);
  const Request next = request_for(joined(so_far, random_tokens(9, 2)), 4);
  const Completion expected = computed(next);
  for (const int cached : {512, 256, 512}) {
    if (cached == 256) flip_a_bit(entries(".window").at(1), 1000);
    const Completion actual = answer(next);
    EXPECT_EQ(actual.cached_tokens, cached);
    EXPECT_TRUE(agree(expected, actual, 1e-4));
  }
}

TEST_F(DiskCacheV4, WherePromptsPartGetsAWindow) {
  const std::vector<Token> system = random_tokens(300, 1);
  for (int seed = 2; const int cached : {0, 0, 256}) {
    const Request request = request_for(joined(system, random_tokens(230, seed++)), 2);
    const Completion actual = answer(request);
    EXPECT_EQ(actual.cached_tokens, cached);
    EXPECT_TRUE(agree(computed(request), actual));
  }
}

TEST_F(DiskCacheV4, ALongPromptThatIsCutOffResumesFromAWindowOnItsWay) {
  const Request request = request_for(random_tokens(4700, 1), 2);
  {
    Engine engine = model.load(options(80));
    engine.submit(request);
    for (int done = 0; done < 4400; done += 64) engine.step();
  }
  EXPECT_EQ(entries(".window").size(), 1);
  EXPECT_EQ(answer(request, options(80)).cached_tokens, 4096);
}

TEST_F(DiskCacheThreads, RestoresSurviveCancelsPausesAndPreemption) {
  std::vector<Request> requests;
  std::vector<Completion> expected;
  for (int seed = 0; seed < 4; ++seed) {
    requests.push_back(prompt_of(seed == 0 ? 8 : 4, seed));
    expected.push_back(computed(requests.back()));
  }
  Options tight = options(24);
  tight.max_sequences = 3;
  tight.draft_tokens = {};
  Engine engine = model.load(tight);
  engine.generate(requests);
  std::mt19937 random(1);
  std::map<RequestId, size_t> asked;
  Transcript transcript;
  for (int turn = 0; turn < 60; ++turn) {
    const size_t which = random() % requests.size();
    const RequestId id = engine.submit(requests[which]);
    asked[id] = which;
    engine.set_priority(id, -turn);
    transcript.step(engine);
    const auto fate = random() % 6;
    if (fate == 0) engine.cancel(id);
    if (fate == 0) asked.erase(id);
    if (fate == 1 || fate == 2) engine.pause(id, fate == 1);
    if (fate == 3) engine.logits(std::vector{1});
    transcript.step(engine);
    engine.resume(id);
  }
  transcript.finish(engine);
  for (const auto& [id, which] : asked)
    EXPECT_TRUE(agree(expected[which], transcript.completions[id])) << id;
  EXPECT_GT(engine.disk_cache_totals().restored_tokens, 0);
  EXPECT_EQ(engine.occupancy().used_pages, 0);
}

TEST(DiskEntry, OnlyItsOwnNamesAreRecognised) {
  const std::string name = disk::Entry{disk::Kind::kWindow, 17, sha256("")}.file_name();
  EXPECT_EQ(disk::Entry::named(name).value().index, 17);
  EXPECT_EQ(disk::Entry::named(name).value().kind, disk::Kind::kWindow);
  for (const std::string& other : {name + "~", "0" + name, name.substr(0, 71), name.substr(0, 6),
                                   std::string(name).replace(9, 1, "g"), std::string()})
    EXPECT_FALSE(disk::Entry::named(other)) << other;
}

TEST(Sha256, GivesThePublishedDigests) {
  EXPECT_EQ(to_hex(sha256("abc")),
            "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
  EXPECT_EQ(to_hex(sha256("abcdbcdecdefdefgefghfghighijhijkijkljklmklmnlmnomnopnopq")),
            "248d6a61d20638b8e5c026930c3e6039a33ce45964ff2167f6ecedd419db06c1");
  EXPECT_EQ(to_hex(sha256(std::string(1'000'000, 'a'))),
            "cdc76e5c9914fb9281a1c7e284d73e67f1809a48a497200e046d39ccc7112cd0");
}

}  // namespace
}  // namespace abyssal
