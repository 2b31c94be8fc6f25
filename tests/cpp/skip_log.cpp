// Appends each skipped test and its reason to the file that ABYSSAL_SKIP_LOG names, for CI to
// judge.
#include <gtest/gtest.h>

#include <cstdlib>
#include <fstream>
#include <string>

namespace {

class SkipLog : public testing::EmptyTestEventListener {
  void OnTestPartResult(const testing::TestPartResult& result) override {
    if (result.skipped())
      write(testing::UnitTest::GetInstance()->current_test_info(), result.message());
  }

  // ctest never starts a disabled test, so any process of the program reports them all.
  void OnTestProgramStart(const testing::UnitTest& tests) override {
    if (tests.disabled_test_count() > 0) write(nullptr, "some tests are disabled");
  }

  static void write(const testing::TestInfo* test, const std::string& reason) {
    const char* path = std::getenv("ABYSSAL_SKIP_LOG");
    if (path == nullptr) return;
    const std::string name =
        test == nullptr ? "GoogleTest" : std::string(test->test_suite_name()) + "." + test->name();
    // In one write, since other processes append too.
    std::ofstream(path, std::ios::app) << name + "\t" + reason + "\n";
  }
};

[[maybe_unused]] const bool kListening = [] {
  testing::UnitTest::GetInstance()->listeners().Append(new SkipLog);
  return true;
}();

}  // namespace
