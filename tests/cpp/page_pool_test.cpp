#include "engine/page_pool.h"

#include <gtest/gtest.h>

namespace abyssal {
namespace {

using Pages = std::vector<PageId>;

// Just long enough for the keys of so many pages.
std::vector<Token> pages_of(Token token, int pages) {
  return std::vector(pages * kPageTokens + 1, token);
}

Pages publish(PagePool& pool, const std::vector<Token>& tokens) {
  Pages pages;
  for (size_t i = 0; i < tokens.size() / kPageTokens; ++i)
    pages.push_back(pool.publish(pool.take(), pool.key_of(tokens, pages, i)));
  return pages;
}

void release(PagePool& pool, const Pages& pages) {
  for (auto page = pages.rbegin(); page != pages.rend(); ++page) pool.release(*page);
}

TEST(PagePool, APageMatchesByItsTokensTheNextAndAllBefore) {
  PagePool pool(4, true);
  const Pages pages = publish(pool, pages_of(1, 3));
  EXPECT_EQ(pool.match(pages_of(1, 4)), pages);
  EXPECT_EQ(pool.match(std::vector<Token>(128, 1)), Pages{pages[0]});
  for (const auto& [changed, matching] :
       {std::pair(0, 0), {63, 0}, {64, 0}, {65, 1}, {128, 1}, {129, 2}, {192, 2}}) {
    std::vector<Token> tokens = pages_of(1, 3);
    tokens[changed] = 2;
    EXPECT_EQ(pool.match(tokens), Pages(pages.begin(), pages.begin() + matching)) << changed;
  }
}

TEST(PagePool, WithoutADraftLayerTheNextTokenMayDiffer) {
  PagePool pool(4, false);
  const Pages pages = publish(pool, pages_of(1, 2));
  EXPECT_EQ(pool.match(std::vector<Token>(128, 1)), Pages{pages[0]});
  for (const auto& [changed, matching] : {std::pair(63, 0), {64, 1}, {127, 1}, {128, 2}}) {
    std::vector<Token> tokens = pages_of(1, 2);
    tokens[changed] = 2;
    EXPECT_EQ(pool.match(tokens), Pages(pages.begin(), pages.begin() + matching)) << changed;
  }
}

TEST(PagePool, EvictsTheLeastRecentlyUsedPrefixFromItsEnd) {
  PagePool pool(5, true);
  const Pages first = publish(pool, pages_of(1, 2));
  release(pool, first);
  release(pool, publish(pool, pages_of(2, 2)));
  for (const PageId page : first) pool.hold(page);
  release(pool, first);

  // The blank page goes first.
  for (const auto& [ones, twos] : {std::pair(2, 2), {2, 1}, {2, 0}, {1, 0}, {0, 0}}) {
    pool.take();
    EXPECT_EQ(pool.match(pages_of(1, 2)).size(), ones);
    EXPECT_EQ(pool.match(pages_of(2, 2)).size(), twos);
    EXPECT_EQ(pool.idle(), ones + twos);
  }
  EXPECT_EQ(pool.available(), 0);
}

TEST(PagePool, EqualPagesBecomeOneWhichLastsWhileAnyoneHoldsIt) {
  PagePool pool(4, true);
  const Pages pages = publish(pool, pages_of(1, 2));
  EXPECT_EQ(publish(pool, pages_of(1, 2)), pages);
  release(pool, pages);
  pool.forget();
  EXPECT_EQ(pool.available(), 2);
  EXPECT_EQ(pool.match(pages_of(1, 2)), pages);

  release(pool, pages);
  pool.forget();
  EXPECT_EQ(pool.available(), 4);
  EXPECT_EQ(pool.match(pages_of(1, 2)), Pages{});
}

}  // namespace
}  // namespace abyssal
