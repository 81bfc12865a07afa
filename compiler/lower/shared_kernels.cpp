#include "compiler/lower/shared_kernels.h"

#include <algorithm>
#include <bit>
#include <set>
#include <unordered_map>

namespace kiln::lower {
namespace {

/// Fewer variants than this are soon compiled, and LLVM can make use of their constants.
constexpr std::size_t kFewestVariants = 4;

std::int64_t bits_of(const Instr& constant) {
  if (!is_float(constant.dtype)) return std::get<std::int64_t>(constant.value);
  const double value = std::get<double>(constant.value);
  return constant.dtype == ir::DType::Float32 ? std::bit_cast<std::uint32_t>(static_cast<float>(value))
                                              : std::bit_cast<std::int64_t>(value);
}

std::vector<std::int64_t> constants_of(const Kernel& kernel) {
  std::vector<std::int64_t> constants;
  for (const Instr& instr : kernel.body) {
    if (instr.kind == Instr::Kind::Constant) constants.push_back(bits_of(instr));
  }
  return constants;
}

std::set<std::vector<std::int64_t>> variants_of(const std::vector<KernelCall*>& calls,
                                                const std::vector<Kernel>& kernels) {
  std::set<std::vector<std::int64_t>> variants;
  for (const KernelCall* call : calls) variants.insert(constants_of(kernels[call->kernel]));
  return variants;
}

std::string text_without_constants(Kernel kernel) {
  for (Instr& instr : kernel.body) instr.value = {};
  return to_text(kernel);
}

/// `calls` are of kernels that are equal but for their constants.
void pass_differing_constants(const std::vector<KernelCall*>& calls, std::vector<Kernel>& kernels) {
  const auto variants = variants_of(calls, kernels);
  if (variants.size() < kFewestVariants) return;

  const std::vector<std::int64_t>& first = *variants.begin();
  std::vector<bool> differs(first.size());
  for (std::size_t i = 0; i < first.size(); ++i)
    differs[i] = std::ranges::any_of(variants, [&](const auto& other) { return other[i] != first[i]; });
  for (KernelCall* call : calls) {
    std::size_t constant = 0;
    for (Instr& instr : kernels[call->kernel].body) {
      if (instr.kind != Instr::Kind::Constant || !differs[constant++]) continue;
      instr.kind = Instr::Kind::Parameter;
      instr.number = std::ssize(call->numbers);
      call->numbers.push_back(bits_of(instr));
    }
  }
}

}  // namespace

void share_kernels(Program& program) {
  // A kernel's text takes long to write, so it is asked for only where enough kernels of one length differ.
  std::unordered_map<std::size_t, std::vector<KernelCall*>> by_length;
  for_each_kernel_call(program,
                       [&](KernelCall& call) { by_length[program.kernels[call.kernel].body.size()].push_back(&call); });
  for (const auto& [length, calls] : by_length) {
    if (variants_of(calls, program.kernels).size() < kFewestVariants) continue;
    std::unordered_map<std::string, std::vector<KernelCall*>> by_text;
    for (KernelCall* call : calls) by_text[text_without_constants(program.kernels[call->kernel])].push_back(call);
    for (const auto& [text, alike] : by_text) pass_differing_constants(alike, program.kernels);
  }
}

}  // namespace kiln::lower
