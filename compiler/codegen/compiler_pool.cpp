#include "compiler/codegen/compiler_pool.h"

#include <mutex>
#include <utility>
#include <vector>

namespace kiln::codegen {
namespace {

constexpr std::size_t kMostIdleCompilers = 4;

std::mutex pool_mutex;

/// Never destroyed, since LLVM's own statics may go first.
std::vector<std::unique_ptr<ObjectCompiler>>& idle_compilers() {
  static auto* const idle = new std::vector<std::unique_ptr<ObjectCompiler>>;
  return *idle;
}

}  // namespace

std::unique_ptr<ObjectCompiler> take_compiler() {
  std::unique_lock lock(pool_mutex);
  if (idle_compilers().empty()) {
    lock.unlock();
    return std::make_unique<ObjectCompiler>();
  }
  std::unique_ptr<ObjectCompiler> compiler = std::move(idle_compilers().back());
  idle_compilers().pop_back();
  return compiler;
}

void keep_compiler(std::unique_ptr<ObjectCompiler> compiler) {
  const std::scoped_lock lock(pool_mutex);
  if (idle_compilers().size() < kMostIdleCompilers) idle_compilers().push_back(std::move(compiler));
}

}  // namespace kiln::codegen
