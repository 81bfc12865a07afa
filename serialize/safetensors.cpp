#include "serialize/safetensors.h"

#include <ATen/ops/empty.h>
#include <c10/util/safe_numerics.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "serialize/program/json_limits.h"
#include "serialize/support/errors.h"
#include "serialize/support/limits.h"
#include "serialize/support/text.h"

namespace kiln::serialize {
namespace {

constexpr std::uint64_t kLengthBytes = 8;

std::uint64_t header_length(const Source& source) {
  std::uint64_t length = 0;
  source.read_into(0, {reinterpret_cast<char*>(&length), sizeof length});
  return length;
}

c10::ScalarType dtype_named(const std::string& name) {
  static const std::map<std::string, c10::ScalarType> known{{"BOOL", c10::kBool},
                                                            {"U8", c10::kByte},
                                                            {"I8", c10::kChar},
                                                            {"U16", c10::kUInt16},
                                                            {"I16", c10::kShort},
                                                            {"U32", c10::kUInt32},
                                                            {"I32", c10::kInt},
                                                            {"U64", c10::kUInt64},
                                                            {"I64", c10::kLong},
                                                            {"F16", c10::kHalf},
                                                            {"BF16", c10::kBFloat16},
                                                            {"F32", c10::kFloat},
                                                            {"F64", c10::kDouble},
                                                            {"C64", c10::kComplexFloat},
                                                            {"F8_E4M3", c10::kFloat8_e4m3fn},
                                                            {"F8_E5M2", c10::kFloat8_e5m2}};
  if (!known.contains(name)) throw FormatError("it holds a tensor of the unknown dtype " + in_quotes(name));
  return known.at(name);
}

/// The tensors' bytes begin at `start`, and `unclaimed` of them belong to no earlier tensor.
at::Tensor read_safetensor(const Source& source, std::uint64_t start, std::uint64_t& unclaimed, const std::string& name,
                           const nlohmann::json& entry) {
  const c10::ScalarType dtype = dtype_named(entry.at("dtype"));
  const auto refuse = [&] { fail_damaged("the shape of " + in_quotes(name) + " does not fit its bytes"); };
  for (const char* key : {"shape", "data_offsets"}) {
    if (!std::ranges::all_of(entry.at(key), &nlohmann::json::is_number_unsigned)) refuse();
  }
  const auto sizes = entry.at("shape").get<std::vector<std::int64_t>>();
  const auto [begin, end] = entry.at("data_offsets").get<std::array<std::uint64_t, 2>>();
  // Even a tensor without elements needs strides that fit.
  auto span = static_cast<std::int64_t>(c10::elementSize(dtype));
  const auto is_impossible = [&](std::int64_t size) {
    return size < 0 || c10::mul_overflows(span, std::max<std::int64_t>(size, 1), &span);
  };
  if (std::ranges::any_of(sizes, is_impossible)) refuse();
  const std::uint64_t bytes = std::ranges::count(sizes, 0) > 0 ? 0 : span;
  if (begin > end || end - begin != bytes) refuse();
  if (end > source.size() - start || bytes > unclaimed) fail_damaged("it lacks the bytes of " + in_quotes(name));
  unclaimed -= bytes;
  at::Tensor tensor = at::empty(sizes, dtype);
  source.read_into(start + begin, {static_cast<char*>(tensor.mutable_data_ptr()), bytes});
  return tensor;
}

}  // namespace

bool is_safetensors(std::string_view start) {
  using namespace std::string_view_literals;
  return start.size() > 9 && start.substr(5, 4) == "\0\0\0{"sv;
}

NamedTensors read_safetensors(const Source& source) {
  check_limit(header_length(source), limits::kProgramBytes, "bytes of header");
  const std::string text = source.read(kLengthBytes, header_length(source));
  check_json_limits(text);
  const std::uint64_t start = kLengthBytes + text.size();
  std::uint64_t unclaimed = source.size() - start;
  NamedTensors tensors;
  try {
    const nlohmann::json header = nlohmann::json::parse(text);
    for (const auto& [name, entry] : header.items()) {
      if (name != "__metadata__") tensors.emplace_back(name, read_safetensor(source, start, unclaimed, name, entry));
    }
  } catch (const nlohmann::json::exception&) {
    fail_damaged("its header does not describe tensors as safetensors does");
  }
  return tensors;
}

}  // namespace kiln::serialize
