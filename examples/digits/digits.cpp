#include "digits.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/tensor.h>
#include <zlib.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <iterator>
#include <memory>
#include <sstream>
#include <stdexcept>
#include <vector>

namespace digits {
namespace {

constexpr std::int64_t kPixels = 64;
constexpr std::int64_t kClasses = 10;
constexpr double kBrightest = 16;

std::string read_gzip(const std::filesystem::path& path) {
  const std::unique_ptr<gzFile_s, int (*)(gzFile)> file(gzopen(path.c_str(), "rb"), gzclose);
  if (!file) throw std::runtime_error("cannot open " + path.string());
  std::string text;
  std::array<char, 1 << 16> chunk{};
  while (const int count = gzread(file.get(), chunk.data(), chunk.size())) {
    if (count < 0) throw std::runtime_error("cannot decompress " + path.string());
    text.append(chunk.data(), count);
  }
  return text;
}

at::Tensor read_rows(std::istream& numbers, std::int64_t columns, const std::filesystem::path& path) {
  const std::vector<float> values(std::istream_iterator<float>(numbers), {});
  if (values.empty() || values.size() % columns != 0 || !numbers.eof()) {
    throw std::runtime_error(path.string() + " should hold rows of " + std::to_string(columns) + " numbers");
  }
  return at::tensor(values).view({-1, columns});
}

Examples examples_of(const at::Tensor& rows) {
  return {rows.narrow(1, 0, kPixels).div(kBrightest), rows.select(1, kPixels).to(at::kLong)};
}

}  // namespace

Dataset read_dataset(const std::filesystem::path& path) {
  std::string text = read_gzip(path);
  std::ranges::replace(text, ',', ' ');
  std::istringstream numbers(text);
  const at::Tensor rows = read_rows(numbers, kPixels + 1, path);
  const at::Tensor is_held_out = at::arange(rows.size(0)).remainder(5).eq(0);
  const auto rows_where = [&](const at::Tensor& mask) { return rows.index_select(0, mask.nonzero().flatten()); };
  return {examples_of(rows_where(is_held_out.logical_not())), examples_of(rows_where(is_held_out))};
}

void EagerResults::write(const std::filesystem::path& path) const {
  std::ofstream file(path);
  file.precision(std::numeric_limits<float>::max_digits10);
  file << one_digit_ms << ' ' << all_digits_ms << '\n';
  std::copy_n(logits.const_data_ptr<float>(), logits.numel(), std::ostream_iterator<float>(file, "\n"));
  if (!file.flush()) throw std::runtime_error("cannot write " + path.string());
}

EagerResults EagerResults::read(const std::filesystem::path& path) {
  std::ifstream file(path);
  EagerResults results;
  file >> results.one_digit_ms >> results.all_digits_ms;
  results.logits = read_rows(file, kClasses, path);
  return results;
}

double milliseconds_since(Clock::time_point start) {
  return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
}

double median_milliseconds(const std::function<void()>& call) {
  std::vector<double> times;
  for (const Clock::time_point begin = Clock::now(); times.empty() || milliseconds_since(begin) < 500;) {
    const Clock::time_point start = Clock::now();
    call();
    times.push_back(milliseconds_since(start));
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

}  // namespace digits
