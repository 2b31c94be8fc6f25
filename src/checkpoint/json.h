// Reading JSON that nobody vouches for.
#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace abyssal {

constexpr int kMaxJsonDepth = 64;

// The text must be one object. `origin` names it in errors.
nlohmann::json parse_json_object(std::string_view text, const std::string& origin);

[[noreturn]] void fail_as_invalid_json(const std::string& origin,
                                       const nlohmann::json::exception& error);

// Checked access to an object's members. A null counts as absent, and a member without a fallback
// is required. Errors name the origin and the key.
class Fields {
 public:
  Fields(const nlohmann::json& object, std::string origin, std::string prefix = "");

  bool has(const std::string& key) const { return find(key) != nullptr; }
  const nlohmann::json& json() const { return object_; }

  int integer(const std::string& key, int least, int most, std::optional<int> fallback = {}) const;
  double number(const std::string& key, double least, double most,
                std::optional<double> fallback = {}) const;
  bool flag(const std::string& key, bool fallback = false) const;
  std::string text(const std::string& key, std::optional<std::string> fallback = {}) const;
  Fields object(const std::string& key) const;
  // A list, or one bare value. Empty if absent.
  std::vector<int64_t> integers(const std::string& key, int64_t least, int64_t most) const;
  std::vector<double> numbers(const std::string& key, double least, double most) const;
  std::vector<std::string> texts(const std::string& key) const;
  // The index of the member's value among `allowed`.
  int choice(const std::string& key, const std::vector<std::string_view>& allowed,
             std::optional<int> fallback = {}) const;

  void refuse_flag(const std::string& key) const;  // Throws if it is true.
  // Throws "ORIGIN: 'KEY' is VALUE, but COMPLAINT".
  [[noreturn]] void reject(const std::string& key, const std::string& complaint) const;

 private:
  const nlohmann::json* find(const std::string& key) const;

  const nlohmann::json& object_;
  std::string origin_;
  std::string prefix_;
};

}  // namespace abyssal
