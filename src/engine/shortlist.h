#pragma once

#include <span>
#include <vector>

#include "abyssal/request.h"

namespace abyssal {

// The panels of the output head that a draft is picked from: the commonest tokens, which have the
// lowest ids, the special ones at the end, and those of the sequence's own latest text.
//
// Each token that it lacks can cost a draft, and reading the whole head costs `head_share` of a
// step. So if it would have lacked more than that share of the latest tokens, it is empty.
std::vector<int32_t> shortlist_for(std::span<const Token> tokens, int vocab_size,
                                   double head_share);

}  // namespace abyssal
