#include "core/read_buffer.h"

#include <sys/stat.h>

#include <thread>

#include "faulty_disk.h"
#include "support.h"

namespace abyssal {
namespace {

using Way = ReadBuffer::Way;

class ReadBuffers : public testing::TestWithParam<std::tuple<Way, File::Mode>> {
 protected:
  ReadBuffers() {
    for (int i = 0; i < 20011; ++i) contents_ += static_cast<char>(i * i % 251);
    folder_.write("file", contents_);
    file_ = std::make_unique<File>(path(), std::get<File::Mode>(GetParam()));
    wait_for_the_clock();
  }

  // Some file systems have times that move only with the kernel's tick.
  static void wait_for_the_clock() { std::this_thread::sleep_for(std::chrono::milliseconds(12)); }

  std::filesystem::path path() const { return folder_.path() / "file"; }
  static bool keeps_it_open() { return std::get<File::Mode>(GetParam()) == File::Mode::kRead; }

  static std::string text_of(const File& file, int offset, int bytes) {
    ReadBuffer buffer(std::get<Way>(GetParam()));
    return {reinterpret_cast<const char*>(buffer.read(file, offset, bytes)),
            static_cast<size_t>(bytes)};
  }
  bool is_sound() const { return text_of(*file_, 4000, 16011) == contents_.substr(4000); }
  testing::AssertionResult is_refused() const {
    return fails_with("file' was", [&] { is_sound(); });
  }

  TemporaryFolder folder_;
  std::string contents_;
  std::unique_ptr<File> file_;
};

TEST_P(ReadBuffers, AnyRangeComesAsItIsEvenAcrossParts) {
  folder_.write("first", contents_.substr(0, 5000));
  folder_.write("second", contents_.substr(5000));
  const File parts({folder_.path() / "first", folder_.path() / "second"});
  for (const int offset : {0, 1, 4095, 4096, 4999, 5000, 12289}) {
    for (const int bytes : {1, 4096, 4097, 20011 - offset}) {
      EXPECT_EQ(text_of(*file_, offset, bytes), contents_.substr(offset, bytes));
      EXPECT_EQ(text_of(parts, offset, bytes), contents_.substr(offset, bytes));
    }
  }
}

TEST_P(ReadBuffers, RangesStayWhileLaterOnesAreRead) {
  ReadBuffer buffer(std::get<Way>(GetParam()));
  std::vector<const std::byte*> ranges(100);
  for (int i = 0; i < 100; ++i) ranges[i] = buffer.read(*file_, i, 10000);
  EXPECT_EQ(buffer.read(*file_, 10, 50), ranges[0] + 10);
  EXPECT_EQ(buffer.bytes_read(), 100 * 10000);
  for (int i = 0; i < 100; ++i) EXPECT_EQ(std::memcmp(ranges[i], &contents_[i], 10000), 0);
}

TEST_P(ReadBuffers, ARelativePathOutlivesItsWorkingFolder) {
  const std::filesystem::path before = std::filesystem::current_path();
  current_path(folder_.path());
  file_ = std::make_unique<File>("file", std::get<File::Mode>(GetParam()));
  current_path(before);
  EXPECT_TRUE(is_sound());
}

TEST_P(ReadBuffers, AFileSystemMayRefuseDirectReads) {
  const FaultyDisk disk(FaultyDisk::Fault::kNoDirectReads);
  EXPECT_TRUE(is_sound());
}

TEST_P(ReadBuffers, AReadErrorNamesTheFile) {
  const FaultyDisk disk(FaultyDisk::Fault::kReadError);
  EXPECT_TRUE(fails_with("file': Input/output error", [&] { is_sound(); }));
}

TEST_P(ReadBuffers, ATruncatedFileIsRefused) {
  resize_file(path(), 8192);
  EXPECT_TRUE(is_refused());
}

TEST_P(ReadBuffers, AWriteIsSeenEvenIfItsTimeIsPutBack) {
  const auto written = last_write_time(path());
  std::fstream(path()) << "other";
  EXPECT_TRUE(is_refused());
  last_write_time(path(), written);
  EXPECT_TRUE(is_refused());
}

TEST_P(ReadBuffers, LinksAndModesChangeNothing) {
  create_hard_link(path(), folder_.path() / "link");
  EXPECT_TRUE(is_sound());
  wait_for_the_clock();
  chmod(path().c_str(), 0400);
  EXPECT_TRUE(is_sound());
}

TEST_P(ReadBuffers, AFileThatTakesTheNameIsNeverRead) {
  rename(path(), folder_.path() / "moved");
  folder_.write("file", std::string(contents_.size(), 'x'));
  EXPECT_TRUE(keeps_it_open() ? testing::AssertionResult(is_sound()) : is_refused());
}

INSTANTIATE_TEST_SUITE_P(Ways, ReadBuffers,
                         testing::Combine(testing::Values(Way::kCached, Way::kDirect),
                                          testing::Values(File::Mode::kRead, File::Mode::kReopen)));

}  // namespace
}  // namespace abyssal
