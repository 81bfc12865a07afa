#include "tools/npy.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <set>

#include "serialize/bytes.h"
#include "serialize/layout.h"
#include "serialize/limits.h"
#include "serialize/text.h"

namespace kiln::tools {
namespace {

using serialize::fail_damaged;

constexpr std::string_view kNpyMagic = "\x93NUMPY";

struct TypeCode {
  ir::DType dtype;
  std::string_view code;
};

constexpr std::array<TypeCode, 14> kTypeCodes = {{
    {ir::DType::Bool, "b1"},
    {ir::DType::Int8, "i1"},
    {ir::DType::Int16, "i2"},
    {ir::DType::Int32, "i4"},
    {ir::DType::Int64, "i8"},
    {ir::DType::UInt8, "u1"},
    {ir::DType::UInt16, "u2"},
    {ir::DType::UInt32, "u4"},
    {ir::DType::UInt64, "u8"},
    {ir::DType::Float16, "f2"},
    {ir::DType::Float32, "f4"},
    {ir::DType::Float64, "f8"},
    {ir::DType::Complex64, "c8"},
    {ir::DType::Complex128, "c16"},
}};

[[noreturn]] void fail_not_numbers(const std::string& what) {
  throw FormatError("it holds " + what + ", not numbers of a type that PyTorch has. Convert it with astype()");
}

/// The tokens of the header, which is a Python dict literal.
class HeaderTokens {
 public:
  explicit HeaderTokens(std::string_view text) : rest_(text) {}

  bool accept(std::string_view token) {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\n"), rest_.size()));
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  void expect(std::string_view token) {
    if (!accept(token)) fail_damaged("its header lacks a '" + std::string(token) + "'");
  }

  std::string_view string() {
    const std::string_view quote = accept("\"") ? "\"" : "'";
    if (quote == "'") expect(quote);
    const std::string_view text = rest_.substr(0, rest_.find(quote));
    rest_.remove_prefix(text.size());
    expect(quote);
    return text;
  }

  bool boolean() {
    if (accept("True")) return true;
    expect("False");
    return false;
  }

  ir::Shape shape() {
    ir::Shape sizes;
    expect("(");
    while (!accept(")")) {
      serialize::check_limit(sizes.size() + 1, serialize::limits::kRank, "dimensions");
      const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), sizes.emplace_back());
      if (error != std::errc()) fail_damaged("its shape is not a tuple of integers");
      rest_.remove_prefix(end - rest_.data());
      accept("L");  // Python 2 wrote that after a long.
      accept(",");
    }
    return sizes;
  }

 private:
  std::string_view rest_;
};

/// Returns whether the data is big-endian.
bool parse_header(std::string_view header, NpyArray& array) {
  HeaderTokens tokens(header);
  std::set<std::string_view> keys;
  std::string_view type;
  tokens.expect("{");
  while (!tokens.accept("}")) {
    const std::string_view key = *keys.insert(tokens.string()).first;
    tokens.expect(":");
    if (key == "descr") {
      if (tokens.accept("[")) fail_not_numbers("records");
      type = tokens.string();
    } else if (key == "fortran_order") {
      array.column_major = tokens.boolean();
    } else if (key == "shape") {
      array.sizes = tokens.shape();
    } else {
      fail_damaged("its header has the key " + serialize::in_quotes(key));
    }
    tokens.accept(",");
  }
  if (keys.size() != 3) fail_damaged("its header lacks one of 'descr', 'fortran_order' and 'shape'");

  const std::string_view code = type.substr(type.find_first_of("<>|=") == 0 ? 1 : 0);
  const auto* known = std::ranges::find(kTypeCodes, code, &TypeCode::code);
  if (known == kTypeCodes.end()) fail_not_numbers("elements of the type " + serialize::in_quotes(type));
  array.dtype = known->dtype;
  return type.starts_with('>');
}

void reverse_each_number(NpyArray& array) {
  const bool is_complex = array.dtype == ir::DType::Complex64 || array.dtype == ir::DType::Complex128;
  const std::int64_t width = ir::size_of(array.dtype) / (is_complex ? 2 : 1);
  for (auto number = array.data.begin(); number != array.data.end(); number += width) {
    std::reverse(number, number + width);
  }
}

}  // namespace

bool numpy_has(ir::DType dtype) { return std::ranges::count(kTypeCodes, dtype, &TypeCode::dtype) > 0; }

NpyArray parse_npy(std::string_view bytes) {
  if (!bytes.starts_with(kNpyMagic)) throw FormatError("it is not a .npy or .npz file. Write it with numpy.save");
  serialize::ByteCursor cursor(bytes.substr(kNpyMagic.size()), "its header");
  const auto version = cursor.integer<std::uint8_t>();
  cursor.take(1);  // The minor version.
  if (version < 1 || version > 3)
    throw FormatError("it is in version " + std::to_string(version) + " of the .npy format");

  NpyArray array;
  const std::uint32_t header_size = version == 1 ? cursor.integer<std::uint16_t>() : cursor.integer<std::uint32_t>();
  const bool big_endian = parse_header(cursor.take(header_size), array);
  serialize::verify_layout({array.sizes, ir::Shape(array.sizes.size())});
  const auto size = static_cast<std::size_t>(ir::element_count(array.sizes) * ir::size_of(array.dtype));
  if (cursor.rest().size() < size) {
    fail_damaged("its shape needs " + std::to_string(size) + " bytes, but it has " +
                 std::to_string(cursor.rest().size()));
  }
  array.data = cursor.take(size);
  if (big_endian) reverse_each_number(array);
  if (array.dtype == ir::DType::Bool) {
    for (char& byte : array.data) byte = byte != 0 ? 1 : 0;
  }
  return array;
}

std::string npy_header(ir::DType dtype, const ir::Shape& sizes) {
  std::string dict = "{'descr': '<" + std::string(std::ranges::find(kTypeCodes, dtype, &TypeCode::dtype)->code) +
                     "', 'fortran_order': False, 'shape': (";
  for (const std::int64_t size : sizes) dict += std::to_string(size) + ",";
  dict += ")}";
  constexpr std::size_t kBeforeDict = kNpyMagic.size() + 4;
  constexpr std::size_t kAlignment = 64;
  dict.append(kAlignment - 1 - ((kBeforeDict + dict.size()) % kAlignment), ' ') += '\n';

  std::string header(kNpyMagic);
  serialize::append_integers(header, std::uint8_t{1}, std::uint8_t{0}, static_cast<std::uint16_t>(dict.size()));
  return header + dict;
}

}  // namespace kiln::tools
