#include "compiler/codegen/object_code.h"

#include <llvm/IR/LLVMContext.h>
#include <llvm/IR/Module.h>
#include <llvm/IR/Verifier.h>
#include <llvm/MC/TargetRegistry.h>
#include <llvm/Pass.h>
#include <llvm/Support/CommandLine.h>
#include <llvm/Support/TargetSelect.h>
#include <llvm/TargetParser/Host.h>
#include <llvm/Transforms/Scalar.h>

#include "compiler/codegen/emit_kernel.h"
#include "compiler/ir/internal_error.h"

namespace kiln::codegen {

void initialize_llvm() {
  static const bool failed = [] {
    // This LLVM is kiln's alone, so its options are too. A tile's accesses differ by displacements from one pointer. In
    // a deep nest, loop strength reduction gives each a pointer of its own on the stack, and takes long to do so. A
    // second scheduling of the instructions takes a tenth of the time, and gains nothing on a CPU that reorders them
    // itself.
    for (const char* name : {"disable-lsr", "disable-post-ra"}) {
      llvm::cl::Option* option = llvm::cl::getRegisteredOptions().lookup(name);
      if (option != nullptr) option->addOccurrence(0, option->ArgStr, "true");
    }
    return llvm::InitializeNativeTarget() || llvm::InitializeNativeTargetAsmPrinter();
  }();
  ir::check(!failed, "LLVM has no back end for this CPU");
}

ObjectCompiler::ObjectCompiler(ir::Family family, bool as_text) {
  initialize_llvm();
  llvm::Triple triple(llvm::sys::getProcessTriple());
  triple.setArch(family == ir::Family::Arm ? llvm::Triple::aarch64 : llvm::Triple::x86_64);
  std::string problem;
  const llvm::Target* back_end = llvm::TargetRegistry::lookupTarget(triple, problem);
  if (back_end == nullptr) throw ir::InternalError(problem);
  // Each function names its own CPU.
  machine_.reset(back_end->createTargetMachine(triple, "", "", {}, llvm::Reloc::PIC_, llvm::CodeModel::Small,
                                               llvm::CodeGenOptLevel::Default));
  // The IR is vectorised, unrolled and hoisted already. Only its repeated addresses and splats are worth a pass.
  passes_.add(llvm::createEarlyCSEPass());
  const auto format = as_text ? llvm::CodeGenFileType::AssemblyFile : llvm::CodeGenFileType::ObjectFile;
  ir::check(!machine_->addPassesToEmitFile(passes_, stream_, nullptr, format), "LLVM cannot write machine code");
}

std::unique_ptr<llvm::MemoryBuffer> ObjectCompiler::compile(const lower::Kernel& kernel, const ir::Target& target,
                                                            const std::string& name) {
  llvm::LLVMContext context;
  context.setDiscardValueNames(true);
  llvm::Module module(name, context);
  module.setTargetTriple(machine_->getTargetTriple());
  module.setDataLayout(machine_->createDataLayout());
  emit_kernel(module, name, kernel, target);

  // The back end ends the process on bad IR, so it is checked here, where a fault can still be an exception.
  std::string problem;
  llvm::raw_string_ostream problems(problem);
  if (llvm::verifyModule(module, &problems)) throw ir::InternalError("a kernel is not valid LLVM IR: " + problem);

  code_.clear();
  passes_.run(module);
  return llvm::MemoryBuffer::getMemBufferCopy(code_, name);
}

}  // namespace kiln::codegen
