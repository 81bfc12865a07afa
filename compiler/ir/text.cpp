#include "compiler/ir/text.h"

#include <kiln/error.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <charconv>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "compiler/ir/overloaded.h"

namespace kiln::ir {
namespace {

using std::to_string;

std::string places_text(const auto& op) {
  std::string text = to_text(op.layout);
  for (const Gather::Axis& axis : op.axes) text += " " + to_text(axis.extent) + ":" + to_text(axis.stride);
  return text;
}

std::string op_text(const Op& any) {
  return std::visit(
      Overloaded{
          [](const Source& op) { return (op.foldable ? "weight " : "source ") + to_string(op.storage); },
          [](const Folded& op) { return "folded " + to_string(op.index); },
          [](const Constant& op) { return "constant " + to_text(op.value); },
          [](const Iota&) { return std::string("iota"); },
          [](const View& op) { return "view " + to_text(op.layout); },
          [](const Pointwise& op) { return std::string(traits(op.op).name); },
          [](const Reduce& op) {
            return "reduce " + std::string(traits(op.op).name) + " over " + to_text(op.extent) +
                   (op.tile_width > 0 ? " in tiles of " + to_string(op.tile_width) : "");
          },
          [](const RaggedReduce& op) { return "ragged " + std::string(traits(op.op).name); },
          [](const Prefix& op) { return "prefix " + std::string(traits(op.op).name) + " along " + to_string(op.dim); },
          [](const Stack&) { return std::string("stack"); },
          [](const MatMul&) { return std::string("matmul"); },
          [](const Decoded& op) {
            return "decoded " + to_string(static_cast<int>(op.format.encoding)) + " by " + to_string(op.format.group);
          },
          [](const Gather& op) { return "gather " + places_text(op); },
          [](const Scatter& op) {
            return "scatter " + (op.combine ? std::string(traits(*op.combine).name) + " " : "") + places_text(op);
          },
          [](const Assemble& op) {
            std::string text = "assemble";
            for (const Placement& piece : op.pieces) text += " " + to_text(piece);
            return text;
          },
          [](const Update&) { return std::string("update"); },
          [](const Repair&) { return std::string("repair"); },
          [](const Reinterpret&) { return std::string("reinterpret"); },
          [](const Aten& op) { return "aten " + to_string(op.node); },
          [](const AtenResult& op) { return "result " + to_string(op.storage); },
          [](const Guard& op) { return (op.fault ? "check " : "guard ") + to_string(op.node); },
          [](const Handover&) { return std::string("handover"); },
          [](const FilterGradient&) { return std::string("filter gradient"); },
          [](const Carried& op) { return "carried for " + to_text(op.turns) + " turns"; },
          [](const Turn& op) { return std::string(op.backwards ? "turn from the end" : "turn"); },
          [](const Scan&) { return std::string("scan"); },
          [](const Convolution&) { return std::string("convolution"); },
          [](const Attention&) { return std::string("attention"); },
          [](const Recurrence&) { return std::string("recurrence"); },
      },
      any);
}

}  // namespace

std::string to_text(const Sizes& shape) {
  std::string text = "[";
  for (const Size size : shape) text += (text.size() > 1 ? "," : "") + to_text(size);
  return text + "]";
}

std::string to_text(const Placement& layout) {
  return to_text(layout.sizes) + ":" + to_text(layout.strides) + "+" + to_text(layout.offset);
}

std::string to_text(const Number& number) {
  std::array<char, 32> digits{};
  char* end = std::visit([&](auto value) { return std::to_chars(digits.begin(), digits.end(), value).ptr; }, number);
  return {digits.data(), end};
}

std::string to_text(const Node& node) {
  std::string text = std::string(name_of(node.dtype)) + to_text(node.shape) + " " + op_text(node.op);
  for (const NodeId operand : node.operands) text += " %" + to_string(operand);
  return node.strip.number == 0 ? text : text + " in strip " + to_string(node.strip.number);
}

std::string to_text(const Graph& graph) {
  std::string text;
  for (NodeId id = 0; id < graph.size(); ++id) text += "%" + to_string(id) + " = " + to_text(graph[id]) + "\n";
  text += "return";
  for (const NodeId output : graph.outputs) text += " %" + to_string(output);
  return text + "\n";
}

bool dumping() {
  const char* folder = std::getenv("KILN_DUMP");
  return folder != nullptr && *folder != '\0';
}

void dump(std::string_view name, std::string_view text) {
  const char* folder = std::getenv("KILN_DUMP");
  if (folder == nullptr) return;
  static std::atomic<int> count = 0;
  std::string number = to_string(count++);
  if (number.size() < 4) number.insert(0, 4 - number.size(), '0');
  const auto path = std::filesystem::path(folder) / (to_string(getpid()) + "-" + number + "-" + std::string(name));

  std::error_code ignored;  // A folder that cannot be made shows below, as a file that cannot be written.
  std::filesystem::create_directories(folder, ignored);
  std::ofstream file(path);
  if (!(file << text << std::flush)) {
    throw Error("KILN_DUMP: cannot write " + path.string() + "; name a writable folder, or unset the variable");
  }
}

}  // namespace kiln::ir
