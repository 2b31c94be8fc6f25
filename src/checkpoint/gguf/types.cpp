#include "checkpoint/gguf/types.h"

#include <algorithm>

#include "core/error.h"

namespace abyssal::gguf {
namespace {

struct Refused {
  uint32_t number;
  const char* name;
};

// From 97 on, and 36, they are ik_llama.cpp's.
constexpr Refused kRefused[] = {
    {9, "Q8_1"},         {15, "Q8_K"},       {24, "I8"},          {25, "I16"},
    {27, "I64"},         {28, "F64"},        {31, "Q4_0_4_4"},    {32, "Q4_0_4_8"},
    {33, "Q4_0_8_8"},    {34, "TQ1_0"},      {35, "TQ2_0"},       {36, "I2_S"},
    {40, "NVFP4"},       {41, "Q1_0"},       {42, "Q2_0"},        {43, "F8_E4M3"},
    {97, "Q8_0_X4"},     {98, "Q8_1_X4"},    {99, "Q8_2_X4"},     {133, "Q6_0"},
    {134, "IQ1_BN"},     {135, "IQ2_BN"},    {136, "Q8_K64"},     {146, "IQ4_KSS"},
    {147, "Q8_K16"},     {148, "Q8_K32"},    {149, "Q8_KR8"},     {150, "Q8_K128"},
    {151, "Q8_KV"},      {153, "IQ2_KT"},    {154, "IQ3_KT"},     {155, "IQ4_KT"},
    {157, "IQ2_KL"},     {158, "IQ1_KT"},    {202, "Q4_0_R8"},    {206, "Q5_0_R4"},
    {208, "Q8_0_R8"},    {210, "Q2_K_R4"},   {211, "Q3_K_R4"},    {212, "Q4_K_R4"},
    {213, "Q5_K_R4"},    {214, "Q6_K_R4"},   {216, "IQ2_XXS_R4"}, {217, "IQ2_XS_R4"},
    {218, "IQ3_XXS_R4"}, {219, "IQ1_S_R4"},  {220, "IQ4_NL_R4"},  {221, "IQ3_S_R4"},
    {222, "IQ2_S_R4"},   {223, "IQ4_XS_R8"}, {229, "IQ1_M_R4"},   {230, "BF16_R16"},
    {233, "Q6_0_R4"},    {335, "IQ2_BN_R4"}, {353, "MXFP4_R8"},   {397, "Q8_K_R16"},
    {398, "Q8_KV_R8"},   {399, "Q8_K_R8"}};

}  // namespace

const Type* find_type(uint32_t number) {
  for (const std::span<const Type> types : {ggml_types(), ik_types()}) {
    const auto found = std::ranges::find(types, number, &Type::number);
    if (found != types.end()) return &*found;
  }
  return nullptr;
}

std::string type_name(uint32_t number) {
  if (const Type* type = find_type(number)) return type->name;
  const Refused* found = std::ranges::find(kRefused, number, &Refused::number);
  return found != std::end(kRefused) ? found->name : concat("number ", number);
}

}  // namespace abyssal::gguf
