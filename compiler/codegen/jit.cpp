#include "compiler/codegen/jit.h"

#include <kiln/error.h>
#include <llvm/ExecutionEngine/Orc/LLJIT.h>
#include <llvm/ExecutionEngine/Orc/SelfExecutorProcessControl.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <future>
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

/// The process's loaded kernels, by their text. It links them with ORC, and holds none alive.
class KernelTable {
 public:
  /// Never destroyed: a wrapper in a static variable may outlive any destructor's turn.
  static KernelTable& instance() {
    static auto* const table = new KernelTable;
    return *table;
  }

  MachineCode find(const std::string& key) {
    const std::scoped_lock lock(mutex_);
    const auto entry = loaded_.find(key);
    return entry == loaded_.end() ? nullptr : entry->second.lock();
  }

  std::string new_name() { return "kiln_kernel_" + std::to_string(names_++); }

  MachineCode load(const std::string& key, const std::string& name, std::unique_ptr<llvm::MemoryBuffer> object) {
    const auto kernel = std::make_shared<Loaded>(key);
    const std::scoped_lock lock(mutex_);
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
    const auto unlock = [] { instance().mutex_.unlock(); };
    pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
  }

  void unload(Loaded& kernel) {
    const std::scoped_lock lock(mutex_);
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

  std::mutex mutex_;
  std::unique_ptr<llvm::orc::LLJIT> jit_;
  std::unordered_map<std::string, std::weak_ptr<const KernelFunction>> loaded_;
  std::size_t unloaded_ = 0;
  std::atomic<std::uint64_t> names_ = 0;
};

}  // namespace

std::vector<MachineCode> compile_kernels(std::span<const lower::Kernel* const> kernels, const ir::Target& target,
                                         int threads) {
  if (kernels.empty()) return {};
  KernelTable& table = KernelTable::instance();
  using Codes = std::unordered_map<std::string, MachineCode>;
  Codes codes;
  std::vector<const MachineCode*> wanted;
  std::vector<std::pair<const lower::Kernel*, Codes::value_type*>> missing;
  for (const lower::Kernel* kernel : kernels) {
    const auto [entry, is_new] = codes.try_emplace(target.architecture + "\n" + lower::to_text(*kernel));
    if (is_new) entry->second = table.find(entry->first);
    if (is_new && !entry->second) missing.emplace_back(kernel, &*entry);
    wanted.push_back(&entry->second);
  }

  std::atomic<std::size_t> next = 0;
  const auto work = [&] {
    ObjectCompiler compiler(target);
    for (std::size_t i = next++; i < missing.size(); i = next++) {
      const auto& [kernel, entry] = missing[i];
      const std::string name = table.new_name();
      if (ir::dumping()) ir::dump(name + ".s", entry->first + "\n" + compiler.assembly(*kernel, name));
      entry->second = table.load(entry->first, name, compiler.compile(*kernel, name));
    }
  };
  {
    // A future waits for its thread when it is destroyed, so none outlives an exception.
    std::vector<std::future<void>> helpers;
    for (int i = 1; i < std::min<std::int64_t>(threads, std::ssize(missing)); ++i) {
      helpers.push_back(std::async(std::launch::async | std::launch::deferred, work));
    }
    if (!missing.empty()) work();
    for (auto& helper : helpers) helper.get();
  }

  std::vector<MachineCode> result;
  result.reserve(wanted.size());
  for (const MachineCode* code : wanted) result.push_back(*code);
  return result;
}

}  // namespace kiln::codegen
