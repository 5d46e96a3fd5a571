// Just enough JSON to write a step. NaN and Infinity are spelled as Python's reader takes them.
#pragma once

#include <charconv>
#include <cmath>
#include <concepts>
#include <cstdio>
#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>

namespace whynan {

class Json {
 public:
  Json() : text_("null") {}
  Json(bool value) : text_(value ? "true" : "false") {}
  Json(std::integral auto value) : text_(std::to_string(value)) {}
  Json(const char* value) : Json(value ? Json(std::string(value)) : Json()) {}

  Json(double value) {
    char digits[32];  // `to_chars` ignores the program's locale, and the exponent keeps 1.0 from reading as 1
    text_.assign(digits, std::to_chars(digits, std::end(digits), value, std::chars_format::scientific).ptr);
    if (!std::isfinite(value)) text_ = std::isnan(value) ? "NaN" : value > 0 ? "Infinity" : "-Infinity";
  }

  Json(const std::string& value) : text_("\"") {
    for (const unsigned char letter : value) {
      char escaped[8] = {static_cast<char>(letter)};
      if (letter < ' ' || letter == '"' || letter == '\\') std::snprintf(escaped, sizeof escaped, "\\u%04x", letter);
      text_ += escaped;
    }
    text_ += '"';
  }

  static Json array() { return verbatim("[]"); }

  static Json array(const auto& items, const auto& convert) {
    auto json = array();
    for (const auto& item : items) json.push(convert(item));
    return json;
  }

  static Json array(const auto& items) {
    return array(items, [](const auto& item) { return Json(item); });
  }

  static Json object(std::initializer_list<std::pair<const char*, Json>> fields) {
    auto json = verbatim("{}");
    for (const auto& [key, value] : fields) json.push(verbatim(Json(key).text_ + ":" + value.text_));
    return json;
  }

  void push(const Json& item) { text_.insert(text_.size() - 1, text_.size() > 2 ? "," + item.text_ : item.text_); }

  const std::string& text() const { return text_; }

 private:
  static Json verbatim(std::string text) {
    Json json;
    json.text_ = std::move(text);
    return json;
  }

  std::string text_;
};

}  // namespace whynan
