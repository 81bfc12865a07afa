#include "tools/npy.h"

#include <ATen/ops/empty_permuted.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <nlohmann/json.hpp>
#include <numeric>
#include <span>

#include "serialize/support/bytes.h"
#include "serialize/support/layout.h"
#include "serialize/support/text.h"

namespace kiln::tools {
namespace {

using serialize::fail_damaged;

constexpr std::string_view kNpyMagic = "\x93NUMPY";
constexpr std::size_t kMostHeaderBytes = std::size_t{1} << 20;
constexpr std::array kNumpyTypes = {at::kBool,  at::kChar,   at::kShort,        at::kInt,          at::kLong,
                                    at::kByte,  at::kUInt16, at::kUInt32,       at::kUInt64,       at::kHalf,
                                    at::kFloat, at::kDouble, at::kComplexFloat, at::kComplexDouble};

/// "f4" for float32.
std::string type_code(at::ScalarType dtype) {
  const std::string size = std::to_string(at::elementSize(dtype));
  if (at::isIntegralType(dtype, /*includeBool=*/false)) return (at::isSignedType(dtype) ? "i" : "u") + size;
  return dtype == at::kBool ? "b1" : (at::isComplexType(dtype) ? "c" : "f") + size;
}

[[noreturn]] void fail_not_numbers(const std::string& what) {
  throw FormatError("it holds " + what + ", not numbers of a type that PyTorch has. Convert it with astype()");
}

/// The header is a Python dict literal, which differs from JSON in its quotes, tuples, last commas and capitals.
std::string respelt_as_json(std::string_view literal) {
  std::string json;
  bool is_in_string = false;
  for (const char c : literal) {
    if (c == '\'' || c == '"') {
      is_in_string = !is_in_string;
      json += '"';
    } else if (is_in_string) {
      json += c;
    } else if (c == ')' || c == '}') {
      json.erase(json.find_last_not_of(", \t\n") + 1) += c == ')' ? ']' : '}';
    } else if (c != 'L') {  // Python 2 wrote that after a long.
      json += c == '(' ? '[' : static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
    }
  }
  return json;
}

struct NpyHeader {
  /// A byte order and a type code, such as "<f4".
  std::string type;
  bool is_column_major = false;
  ir::Shape sizes;
};

NpyHeader parse_header(std::string_view literal) try {
  serialize::check_limit(literal.size(), kMostHeaderBytes, "bytes of header");
  const auto header = nlohmann::json::parse(respelt_as_json(literal));
  if (header.at("descr").is_array()) fail_not_numbers("records");
  const nlohmann::json& shape = header.at("shape");
  if (!std::ranges::all_of(shape, &nlohmann::json::is_number_integer)) fail_damaged("its shape is not of integers");
  return {header.at("descr").get<std::string>(), header.at("fortran_order").get<bool>(), shape.get<ir::Shape>()};
} catch (const nlohmann::json::exception&) {
  fail_damaged("its header is not a dict of 'descr', 'fortran_order' and 'shape'");
}

at::Tensor read_elements(const NpyHeader& header, std::string_view bytes) {
  const std::string code = header.type.substr(header.type.find_first_of("<>|=") == 0 ? 1 : 0);
  const auto* dtype = std::ranges::find(kNumpyTypes, code, type_code);
  if (dtype == kNumpyTypes.end()) fail_not_numbers("elements of the type " + serialize::in_quotes(header.type));
  serialize::verify_layout({header.sizes, ir::Shape(header.sizes.size())});
  const std::size_t size = ir::element_count(header.sizes) * at::elementSize(*dtype);
  if (bytes.size() < size) {
    fail_damaged("its shape needs " + std::to_string(size) + " bytes, but it has " + std::to_string(bytes.size()));
  }

  ir::Shape order(header.sizes.size());
  std::iota(order.begin(), order.end(), 0);
  if (header.is_column_major) std::ranges::reverse(order);
  const at::Tensor tensor = at::empty_permuted(header.sizes, order, *dtype);
  const std::span data(static_cast<char*>(tensor.mutable_data_ptr()), size);
  std::ranges::copy(bytes.substr(0, size), data.begin());
  if (header.type.starts_with('>')) {
    const std::size_t width = at::elementSize(c10::toRealValueType(*dtype));
    for (std::size_t first = 0; first < size; first += width) std::ranges::reverse(data.subspan(first, width));
  }
  if (*dtype == at::kBool) std::ranges::transform(data, data.begin(), [](char byte) { return byte != 0; });
  return tensor.contiguous();
}

}  // namespace

at::Tensor parse_npy(std::string_view bytes) {
  if (!bytes.starts_with(kNpyMagic)) throw FormatError("it is not a .npy or .npz file. Write it with numpy.save");
  serialize::ByteCursor cursor(bytes.substr(kNpyMagic.size()), "its header");
  const auto version = cursor.integer<std::uint8_t>();
  cursor.take(1);  // The minor version.
  if (version < 1 || version > 3) {
    throw FormatError("it is in version " + std::to_string(version) + " of the .npy format");
  }
  const std::uint32_t header_size = version == 1 ? cursor.integer<std::uint16_t>() : cursor.integer<std::uint32_t>();
  const NpyHeader header = parse_header(cursor.take(header_size));
  return read_elements(header, cursor.rest());
}

void write_npy(const at::Tensor& tensor, const serialize::Sink& sink) {
  at::ScalarType dtype = tensor.scalar_type();
  if (std::ranges::count(kNumpyTypes, dtype) == 0) dtype = tensor.is_complex() ? at::kComplexFloat : at::kFloat;
  const at::Tensor plain = tensor.to(dtype).resolve_conj().resolve_neg().contiguous();

  std::string dict = "{'descr': '<" + type_code(dtype) + "', 'fortran_order': False, 'shape': (";
  for (const std::int64_t size : plain.sizes()) dict += std::to_string(size) + ",";
  dict += ")}";
  constexpr std::size_t kBeforeDict = kNpyMagic.size() + 4;
  constexpr std::size_t kAlignment = 64;
  dict.append(kAlignment - 1 - ((kBeforeDict + dict.size()) % kAlignment), ' ') += '\n';

  std::string header(kNpyMagic);
  serialize::append_integers(header, std::uint8_t{1}, std::uint8_t{0}, static_cast<std::uint16_t>(dict.size()));
  sink(header + dict);
  sink({static_cast<const char*>(plain.const_data_ptr()), plain.nbytes()});
}

}  // namespace kiln::tools
