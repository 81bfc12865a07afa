#include <kiln/report.h>

#include <ostream>
#include <string_view>

namespace kiln {
namespace {

void print_count(std::ostream& stream, std::int64_t count, std::string_view noun) {
  stream << count << ' ' << noun << (count == 1 ? "" : "s");
}

void print_lines(std::ostream& stream, std::string_view heading, const std::vector<std::string>& lines) {
  if (!lines.empty()) stream << heading << ":\n";
  for (const std::string& line : lines) stream << "  " << line << '\n';
}

void print_ops(std::ostream& stream, std::string_view heading, const std::map<std::string, std::int64_t>& ops) {
  std::vector<std::string> lines;
  lines.reserve(ops.size());
  for (const auto& [op, count] : ops) lines.push_back(op + " x" + std::to_string(count));
  print_lines(stream, heading, lines);
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, const Report& report) {
  stream << report.name << ": ";
  print_count(stream, report.compiled_calls, "compiled call");
  stream << ", ";
  print_count(stream, report.fallback_calls, "fallback call");
  stream << ", ";
  print_count(stream, report.traces, "trace");
  stream << ", ";
  print_count(stream, report.compilations, "compilation");
  stream << '\n';
  if (report.compiled_calls + report.fallback_calls + report.traces == 0)
    stream << "No call has reached the wrapper.\n";
  print_lines(stream, "Signatures", report.signatures);
  print_ops(stream, "Ops in generated code", report.jit_ops);
  print_ops(stream, "Ops run through ATen", report.aten_ops);
  if (report.compiled_backward_passes > 0)
    stream << "Compiled backward passes: " << report.compiled_backward_passes << "\n";
  print_lines(stream, "Followed " + std::to_string(report.followed_calls) + " of the compiled calls because",
              report.follow_reasons);
  print_lines(stream, "Fell back because", report.fallback_reasons);
  return stream;
}

}  // namespace kiln
