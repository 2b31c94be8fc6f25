#include "checkpoint/json.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "core/error.h"

namespace abyssal {
namespace {

using Json = nlohmann::json;

// The parser itself doesn't recurse, but copying and printing a value do.
void limit_depth(std::string_view text, const std::string& origin) {
  int depth = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '"') {
      in_string = !in_string;
    } else if (in_string) {
      i += c == '\\' ? 1 : 0;
    } else if (c == '{' || c == '[') {
      require(++depth <= kMaxJsonDepth, origin, " nests more than ", kMaxJsonDepth, " levels deep");
    } else if (c == '}' || c == ']') {
      --depth;
    }
  }
}

// Some tools write whole numbers as 4096.0.
std::optional<int64_t> whole_number(const Json& value, int64_t least, int64_t most) {
  if (!value.is_number()) return std::nullopt;
  const auto number = value.get<double>();
  const bool fits = number >= static_cast<double>(least) && number <= static_cast<double>(most);
  return fits && number == std::floor(number) ? std::optional(value.get<int64_t>()) : std::nullopt;
}

std::span<const Json> elements(const Json* value) {
  if (value == nullptr) return {};
  if (value->is_array()) return value->get_ref<const Json::array_t&>();
  return {value, 1};
}

}  // namespace

void fail_as_invalid_json(const std::string& origin, const Json::exception& error) {
  const std::string_view detail = error.what();  // "[its own code] its message"
  fail(origin, " is not valid UTF-8 JSON: ", quote(detail.substr(detail.find(' ') + 1)));
}

Json parse_json_object(std::string_view text, const std::string& origin) {
  limit_depth(text, origin);
  Json value;
  try {
    value = Json::parse(text);
  } catch (const Json::exception& error) {
    fail_as_invalid_json(origin, error);
  }
  require(value.is_object(), origin, " must hold a JSON object");
  return value;
}

Fields::Fields(const Json& object, std::string origin, std::string prefix)
    : object_(object), origin_(std::move(origin)), prefix_(std::move(prefix)) {}

const Json* Fields::find(const std::string& key) const {
  const auto found = object_.find(key);
  return found == object_.end() || found->is_null() ? nullptr : &*found;
}

void Fields::reject(const std::string& key, const std::string& complaint) const {
  const Json* value = find(key);
  std::string shown =
      value == nullptr ? "missing" : value->dump(-1, ' ', true, Json::error_handler_t::replace);
  if (shown.size() > 80) shown = shown.substr(0, 80) + "...";
  fail(origin_, ": ", quote(prefix_ + key), " is ", shown, ", but ", complaint);
}

void Fields::refuse_flag(const std::string& key) const {
  if (flag(key)) reject(key, "that is not supported");
}

int Fields::integer(const std::string& key, int least, int most,
                    std::optional<int> fallback) const {
  const Json* value = find(key);
  if (value == nullptr && fallback) return *fallback;
  const auto number = value != nullptr ? whole_number(*value, least, most) : std::nullopt;
  if (!number) {
    reject(key, least == most ? concat("must be ", least)
                              : concat("must be a whole number from ", least, " to ", most));
  }
  return static_cast<int>(*number);
}

double Fields::number(const std::string& key, double least, double most,
                      std::optional<double> fallback) const {
  const Json* value = find(key);
  if (value == nullptr && fallback) return *fallback;
  const double number = value != nullptr && value->is_number() ? value->get<double>() : NAN;
  if (!(number >= least && number <= most)) {
    reject(key, concat("must be a number from ", least, " to ", most));
  }
  return number;
}

bool Fields::flag(const std::string& key, bool fallback) const {
  const Json* value = find(key);
  if (value == nullptr) return fallback;
  if (!value->is_boolean()) reject(key, "must be true or false");
  return value->get<bool>();
}

std::string Fields::text(const std::string& key, std::optional<std::string> fallback) const {
  const Json* value = find(key);
  if (value == nullptr && fallback) return *std::move(fallback);
  if (value == nullptr || !value->is_string()) reject(key, "must be a string");
  return value->get<std::string>();
}

Fields Fields::object(const std::string& key) const {
  const Json* value = find(key);
  if (value == nullptr || !value->is_object()) reject(key, "must be an object");
  return {*value, origin_, prefix_ + key + "."};
}

std::vector<int64_t> Fields::integers(const std::string& key, int64_t least, int64_t most) const {
  std::vector<int64_t> numbers;
  for (const Json& element : elements(find(key))) {
    const auto number = whole_number(element, least, most);
    if (!number) reject(key, concat("must hold whole numbers from ", least, " to ", most));
    numbers.push_back(*number);
  }
  return numbers;
}

std::vector<double> Fields::numbers(const std::string& key, double least, double most) const {
  std::vector<double> numbers;
  for (const Json& element : elements(find(key))) {
    numbers.push_back(element.is_number() ? element.get<double>() : NAN);
    if (!(numbers.back() >= least && numbers.back() <= most))
      reject(key, concat("must hold numbers from ", least, " to ", most));
  }
  return numbers;
}

std::vector<std::string> Fields::texts(const std::string& key) const {
  std::vector<std::string> strings;
  for (const Json& element : elements(find(key))) {
    if (!element.is_string()) reject(key, "must hold strings");
    strings.push_back(element.get<std::string>());
  }
  return strings;
}

int Fields::choice(const std::string& key, const std::vector<std::string_view>& allowed,
                   std::optional<int> fallback) const {
  if (!has(key) && fallback) return *fallback;
  const auto found = std::find(allowed.begin(), allowed.end(), text(key));
  if (found != allowed.end()) return static_cast<int>(found - allowed.begin());
  std::string names;
  for (const std::string_view name : allowed) names += concat(names.empty() ? "" : ", ", name);
  reject(key, "abyssal supports only: " + names);
}

}  // namespace abyssal
