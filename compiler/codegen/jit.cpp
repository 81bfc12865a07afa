#include "compiler/codegen/jit.h"

#include <kiln/error.h>
#include <llvm/ExecutionEngine/Orc/LLJIT.h>
#include <llvm/ExecutionEngine/Orc/SelfExecutorProcessControl.h>
#include <omp.h>
#include <pthread.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <exception>
#include <functional>
#include <mutex>
#include <string>
#include <unordered_map>

#include "compiler/codegen/object_code.h"
#include "compiler/ir/text.h"

namespace kiln::codegen {
namespace {

void throw_if(llvm::Error error) {
  if (error) throw Error("kiln could not load generated code: " + llvm::toString(std::move(error)));
}

template <typename T>
T unwrap(llvm::Expected<T> expected) {
  throw_if(expected.takeError());
  return std::move(*expected);
}

/// About how many instructions a kernel comes to, once its tiles and short loops are written out.
std::int64_t emitted_size(const lower::Kernel& kernel) {
  std::int64_t size = 0;
  for (const lower::Instr& instr : kernel.body) {
    std::int64_t copies = 1;
    for (lower::LoopId id = 0; id < std::ssize(kernel.loops); ++id) {
      const lower::Loop& loop = kernel.loops[id];
      if ((instr.loops & lower::loop_bit(id)) != 0) copies *= loop.lanes / loop.vector_width * loop.rows * loop.unroll;
    }
    size += copies;
  }
  return size;
}

/// LibTorch's pool spins for a while after the traced run, and would take the cores from any other threads.
void on_threads(int count, const std::function<void(bool is_caller)>& work) {
  if (count == 1) work(true);
  if (count <= 1) return;
  std::vector<std::exception_ptr> failures(count);
#pragma omp parallel num_threads(count)
  try {
    work(omp_get_thread_num() == 0);
  } catch (...) {
    failures[omp_get_thread_num()] = std::current_exception();
  }
  for (const std::exception_ptr& failure : failures) {
    if (failure) std::rethrow_exception(failure);
  }
}

std::mutex table_mutex;

/// Registered first, so that it runs last: `fork` waits for a compiling thread, which may still need the table.
[[gnu::constructor(101)]] void hold_table_across_fork() {
  const auto unlock = [] { table_mutex.unlock(); };
  pthread_atfork([] { table_mutex.lock(); }, unlock, unlock);
}

/// The process's loaded kernels, by their text. It links them with ORC, and holds none alive. It also keeps a few idle
/// compilers.
class KernelTable {
 public:
  /// Never destroyed: a wrapper in a static variable may outlive any destructor's turn.
  static KernelTable& instance() {
    static auto* const table = new KernelTable;
    return *table;
  }

  MachineCode find(const std::string& key) {
    const std::scoped_lock lock(table_mutex);
    const auto entry = loaded_.find(key);
    return entry == loaded_.end() ? nullptr : entry->second.lock();
  }

  std::unique_ptr<ObjectCompiler> take_compiler(const ir::Target& target) {
    if (const std::scoped_lock lock(table_mutex); !idle_.empty()) {
      std::unique_ptr<ObjectCompiler> compiler = std::move(idle_.back());
      idle_.pop_back();
      return compiler;
    }
    return std::make_unique<ObjectCompiler>(target.family);
  }

  void keep_compiler(std::unique_ptr<ObjectCompiler> compiler) {
    constexpr std::size_t kMostIdle = 4;
    const std::scoped_lock lock(table_mutex);
    if (idle_.size() < kMostIdle) idle_.push_back(std::move(compiler));
  }

  std::string new_name() { return "kiln_kernel_" + std::to_string(names_++); }

  MachineCode load(const std::string& key, const std::string& name, std::unique_ptr<llvm::MemoryBuffer> object) {
    const auto kernel = std::make_shared<Loaded>(key);
    const std::scoped_lock lock(table_mutex);
    kernel->tracker = jit_->getMainJITDylib().createResourceTracker();
    throw_if(jit_->addObjectFile(kernel->tracker, std::move(object)));
    kernel->function = unwrap(jit_->lookup(name)).toPtr<KernelFunction>();
    MachineCode code(kernel, &kernel->function);
    loaded_[key] = code;
    return code;
  }

 private:
  struct Loaded {
    explicit Loaded(std::string key) : key(std::move(key)) {}
    ~Loaded() { instance().unload(*this); }
    Loaded(const Loaded&) = delete;
    Loaded& operator=(const Loaded&) = delete;

    std::string key;
    llvm::orc::ResourceTrackerSP tracker;
    KernelFunction function = nullptr;
  };

  KernelTable() {
    initialize_llvm();
    // Linking happens on the calling thread: ORC's own would not survive a fork.
    auto process = unwrap(
        llvm::orc::SelfExecutorProcessControl::Create(nullptr, std::make_unique<llvm::orc::InPlaceTaskDispatcher>()));
    jit_ = unwrap(llvm::orc::LLJITBuilder()
                      .setExecutorProcessControl(std::move(process))
                      .setPlatformSetUp(llvm::orc::setUpInactivePlatform)
                      .create());
  }

  void unload(Loaded& kernel) {
    const std::scoped_lock lock(table_mutex);
    if (const auto entry = loaded_.find(kernel.key); entry != loaded_.end() && entry->second.expired())
      loaded_.erase(entry);
    if (kernel.tracker) llvm::consumeError(kernel.tracker->remove());
    kernel.tracker = nullptr;
    // ORC keeps the name of every symbol that it has seen, until it is asked to sweep them.
    if (++unloaded_ > loaded_.size()) {
      jit_->getExecutionSession().getSymbolStringPool()->clearDeadEntries();
      unloaded_ = 0;
    }
  }

  std::unique_ptr<llvm::orc::LLJIT> jit_;
  std::unordered_map<std::string, std::weak_ptr<const KernelFunction>> loaded_;
  std::vector<std::unique_ptr<ObjectCompiler>> idle_;
  std::size_t unloaded_ = 0;
  std::atomic<std::uint64_t> names_ = 0;
};

}  // namespace

void while_llvm_starts(const ir::Target& target, int threads, const std::function<void()>& work) {
  static std::atomic<bool> has_started = false;
  const int team = has_started.exchange(true) ? 1 : std::min(threads, 2);
  on_threads(team, [&](bool is_caller) {
    if (is_caller) return work();
    // Most of what a first kernel costs is paging LLVM in, and building its tables for this CPU.
    const lower::Kernel trivial{.body = {lower::Instr{}}};
    KernelTable& table = KernelTable::instance();
    std::array compilers{table.take_compiler(target), table.take_compiler(target)};
    for (std::unique_ptr<ObjectCompiler>& compiler : compilers) {
      compiler->compile(trivial, target, "trivial");
      table.keep_compiler(std::move(compiler));
    }
  });
}

std::string assembly_of(const lower::Kernel& kernel, const ir::Target& target, const std::string& name) {
  return ObjectCompiler(target.family, /*as_text=*/true).compile(kernel, target, name)->getBuffer().str();
}

std::vector<MachineCode> compile_kernels(std::span<const lower::Kernel* const> kernels, const ir::Target& target,
                                         int threads) {
  if (kernels.empty()) return {};
  KernelTable& table = KernelTable::instance();
  using Codes = std::unordered_map<std::string, MachineCode>;
  Codes codes;
  std::vector<const MachineCode*> wanted;
  std::vector<std::pair<const lower::Kernel*, Codes::value_type*>> missing;
  for (const lower::Kernel* kernel : kernels) {
    const auto [entry, is_new] =
        codes.try_emplace(target.architecture + target.features + "\n" + lower::to_text(*kernel));
    if (is_new) entry->second = table.find(entry->first);
    if (is_new && !entry->second) missing.emplace_back(kernel, &*entry);
    wanted.push_back(&entry->second);
  }

  // The longest first, so that no thread is left with one at the end.
  std::ranges::stable_sort(missing, std::greater(), [](const auto& job) { return emitted_size(*job.first); });
  std::atomic<std::size_t> next = 0;
  on_threads(static_cast<int>(std::min<std::int64_t>(threads, std::ssize(missing))), [&](bool /*is_caller*/) {
    std::unique_ptr<ObjectCompiler> compiler = table.take_compiler(target);
    for (std::size_t i = next++; i < missing.size(); i = next++) {
      const auto& [kernel, entry] = missing[i];
      const std::string name = table.new_name();
      if (ir::dumping()) ir::dump(name + ".s", entry->first + "\n" + assembly_of(*kernel, target, name));
      entry->second = table.load(entry->first, name, compiler->compile(*kernel, target, name));
    }
    table.keep_compiler(std::move(compiler));
  });

  std::vector<MachineCode> result;
  result.reserve(wanted.size());
  for (const MachineCode* code : wanted) result.push_back(*code);
  return result;
}

}  // namespace kiln::codegen
