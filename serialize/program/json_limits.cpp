#include "serialize/program/json_limits.h"

#include <nlohmann/json.hpp>

#include "serialize/support/errors.h"
#include "serialize/support/limits.h"

namespace kiln::serialize {
namespace {

/// The callback of `json::parse` could count too, but it makes a list of objects take quadratic time.
class ValueCounter final : public nlohmann::json::json_sax_t {
 public:
  bool null() override { return count(); }
  bool boolean(bool /*value*/) override { return count(); }
  bool number_integer(number_integer_t /*value*/) override { return count(); }
  bool number_unsigned(number_unsigned_t /*value*/) override { return count(); }
  bool number_float(number_float_t /*value*/, const string_t& /*text*/) override { return count(); }
  bool string(string_t& /*value*/) override { return count(); }
  bool binary(binary_t& /*value*/) override { return count(); }
  bool key(string_t& /*name*/) override { return true; }
  bool start_object(std::size_t size) override { return start_array(size); }
  bool end_object() override { return end_array(); }
  bool start_array(std::size_t /*size*/) override {
    check_limit(++depth_, limits::kProgramDepth, "levels of nesting in its program");
    return count();
  }
  bool end_array() override { return depth_-- > 0; }
  bool parse_error(std::size_t /*position*/, const std::string& /*token*/,
                   const nlohmann::json::exception& /*error*/) override {
    return false;
  }

 private:
  bool count() {
    check_limit(++values_, limits::kProgramValues, "JSON values in its program");
    return true;
  }

  std::size_t values_ = 0;
  std::size_t depth_ = 0;
};

}  // namespace

void check_json_limits(std::string_view text) {
  check_limit(text.size(), limits::kProgramBytes, "bytes of program");
  ValueCounter counter;
  if (!nlohmann::json::sax_parse(text, &counter)) fail_damaged("its program is not JSON");
}

}  // namespace kiln::serialize
