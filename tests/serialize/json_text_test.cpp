#include <gtest/gtest.h>
#include <kiln/error.h>

#include <nlohmann/json.hpp>

#include "serialize/json_text/document.h"

namespace kiln::serialize::json_text {
namespace {

using nlohmann::json;

void expect_same(Value value, const json& expected) {
  ASSERT_EQ(value.is_null(), expected.is_null());
  ASSERT_EQ(value.is_boolean(), expected.is_boolean());
  ASSERT_EQ(value.is_true(), expected == json(true));
  ASSERT_EQ(value.is_integer(), expected.is_number_integer());
  ASSERT_EQ(value.is_string(), expected.is_string());
  ASSERT_EQ(value.is_array(), expected.is_array());
  ASSERT_EQ(value.is_object(), expected.is_object());
  EXPECT_FALSE(value.find("absent"));
  if (expected.is_number_integer()) {
    EXPECT_EQ(value.integer(), expected.get<std::int64_t>());
  } else if (expected.is_string()) {
    EXPECT_EQ(value.text(), expected.get<std::string>());
  } else if (expected.is_array()) {
    ASSERT_EQ(value.size(), expected.size());
    auto item = expected.begin();
    for (const Value own : value) expect_same(own, *item++);
  } else if (expected.is_object()) {
    for (const auto& [key, member] : expected.items()) expect_same(value.find(key).value(), member);
  }
}

void expect_read_as_nlohmann_does(const std::string& text) {
  SCOPED_TRACE(text);
  if (json::accept(text)) {
    expect_same(Document(text).root(), json::parse(text));
  } else {
    EXPECT_THROW(Document{text}, FormatError);
  }
}

TEST(JsonText, EveryCutAndEveryChangedCharacterIsReadAsAnotherParserDoes) {
  for (const std::string text : {R"( {"a":1, "\u0061":[[],{}], "b":{"a":null}})", "[0,-12,0.5,1e+2,true,false]",
                                 R"("é\"\\\/\b\f\n\r\t")", R"("\u0000\u00e9\u20AC\ud83d\ude00")"}) {
    expect_read_as_nlohmann_does(text);
    for (std::size_t position = 0; position < text.size(); ++position) {
      expect_read_as_nlohmann_does(text.substr(0, position));
      expect_read_as_nlohmann_does(std::string(text).erase(position, 1));
      for (const char other : std::string_view("[]{},:\"\\ \n-+.01cdeux\x01\xFF")) {
        expect_read_as_nlohmann_does(std::string(text).replace(position, 1, 1, other));
      }
    }
  }
}

TEST(JsonText, AnIntegerPast64BitsHasNoValue) {
  EXPECT_EQ(Document("-9223372036854775808").root().integer(), INT64_MIN);
  EXPECT_EQ(Document("9223372036854775808").root().integer(), std::nullopt);
}

}  // namespace
}  // namespace kiln::serialize::json_text
