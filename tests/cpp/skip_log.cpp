// Appends each skipped test and its reason to the file that ABYSSAL_SKIP_LOG names, for CI.
#include <gtest/gtest.h>

#include <cstdlib>
#include <fstream>
#include <string>

namespace {

void log_skip(const std::string& test, const std::string& reason) {
  // In one write, since other processes append too.
  if (const char* path = std::getenv("ABYSSAL_SKIP_LOG"))
    std::ofstream(path, std::ios::app) << test + "\t" + reason + "\n";
}

class SkipLog : public testing::EmptyTestEventListener {
  // ctest never starts a disabled test, so the others report it.
  void OnTestProgramStart(const testing::UnitTest& tests) override {
    if (tests.disabled_test_count() > 0) log_skip("GoogleTest", "some tests are disabled");
  }

  void OnTestEnd(const testing::TestInfo& test) override {
    for (int i = 0; i < test.result()->total_part_count(); ++i) {
      const testing::TestPartResult& part = test.result()->GetTestPartResult(i);
      if (part.skipped())
        log_skip(std::string(test.test_suite_name()) + "." + test.name(), part.message());
    }
  }
};

[[maybe_unused]] const bool kListening = [] {
  testing::UnitTest::GetInstance()->listeners().Append(new SkipLog);
  return true;
}();

}  // namespace
