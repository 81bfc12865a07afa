#include "compiler/codegen/emit_kernel.h"

#include <llvm/IR/Module.h>

#include "compiler/codegen/body_emitter.h"

namespace kiln::codegen {
namespace {

/// Emits the loops around a kernel's store.
class NestEmitter {
 public:
  NestEmitter(Builder& builder, const lower::Kernel& kernel, const Parameters& parameters, BodyEmitter& body)
      : b_(builder),
        kernel_(kernel),
        parameters_(parameters),
        body_(body),
        counters_(kernel.nest.size()),
        tilings_(kernel.loops.size()) {
    for (const lower::Level& level : kernel.nest) tilings_[level.loop] = tiling_of(kernel.loops[level.loop]);
    if (kernel.prefetch) prefetched_per_turn_ = bytes_to_prefetch(*kernel.prefetch);
  }

  void emit(llvm::Value* first_task, llvm::Value* end_task) {
    if (const auto& tasks = kernel_.index_tasks) {
      llvm::Value* extent = parameters_.value_of(kernel_.body[tasks->clamp].extent);
      const auto first_index = [&](llvm::Value* task) {
        return b_.CreateUDiv(b_.CreateNSWMul(task, extent), parameters_.value_of(tasks->count));
      };
      first_own_index_ = first_index(first_task);
      own_indices_ = b_.CreateNSWSub(first_index(end_task), first_own_index_);
    }
    if (kernel_.task_levels == 0) {
      open_level(0);
      return;
    }
    body_.hoist();
    Carried none;
    emit_loop(b_, first_task, end_task, none, [&](llvm::Value* task) {
      for (std::size_t depth = kernel_.task_levels - 1; depth > 0; --depth) {
        llvm::Value* count = count_at(depth);
        counters_[depth] = b_.CreateURem(task, count);
        task = b_.CreateUDiv(task, count);
      }
      counters_[0] = task;
      open_level(0);
    });
  }

 private:
  /// Tiles come in at most two sizes, the large ones first. Lanes end in one short tile. Rows are shared out evenly
  /// instead, since a tile of few rows would wait on its own sums.
  struct Tiling {
    llvm::Value* tiles = nullptr;
    llvm::Value* large_tiles = nullptr;
    std::int64_t large = 1;
    std::int64_t small = 1;
  };

  llvm::Value* number(std::int64_t value) { return b_.getInt64(value); }
  llvm::Value* count_at(std::size_t depth) { return parameters_.value_of(kernel_.nest[depth].count); }
  llvm::Value* divided_up(llvm::Value* a, llvm::Value* b) {
    return b_.CreateSDiv(b_.CreateNSWAdd(a, b_.CreateNSWSub(b, number(1))), b);
  }
  llvm::Value* smaller(llvm::Value* a, llvm::Value* b) { return b_.CreateSelect(b_.CreateICmpSLT(a, b), a, b); }

  llvm::Value* larger(llvm::Value* a, llvm::Value* b) { return b_.CreateSelect(b_.CreateICmpSLT(a, b), b, a); }

  Tiling tiling_of(const lower::Loop& loop) {
    llvm::Value* extent = parameters_.value_of(loop.extent);
    llvm::Value* tiles = divided_up(extent, number(loop.lanes * loop.rows));
    if (loop.rows == 1) {
      const std::int64_t small = loop.extent.is_constant() ? loop.extent.fixed() % loop.lanes : loop.lanes;
      return {tiles, loop.lanes == 1 ? tiles : b_.CreateUDiv(extent, number(loop.lanes)), loop.lanes, small};
    }
    if (loop.extent.is_constant()) {
      const std::int64_t large = ceil_div(loop.extent, loop.tiles()).fixed();
      return {tiles, number((loop.extent - (large - 1) * loop.tiles()).fixed()), large, large - 1};
    }
    // As in `Loop::tiles`.
    const std::int64_t small = loop.fewer_rows();
    tiles = larger(tiles, smaller(number(2), divided_up(extent, number(small))));
    llvm::Value* uncovered = larger(b_.CreateNSWSub(extent, b_.CreateNSWMul(tiles, number(small))), number(0));
    return {tiles, small == loop.rows ? number(0) : divided_up(uncovered, number(loop.rows - small)), loop.rows, small};
  }

  [[nodiscard]] bool is_ordered(std::int32_t depth) const {
    return depth >= 0 && (kernel_.ordered & lower::loop_bit(kernel_.nest[depth].loop)) != 0;
  }

  /// Goes on below `depth`, unless that level has settled an index that is another task's.
  void open_below(std::int32_t depth) {
    const auto& tasks = kernel_.index_tasks;
    // The ordered loops are nested by their numbers.
    if (!tasks || kernel_.body[tasks->clamp].loops >> kernel_.nest[depth].loop != 1) return open_level(depth + 1);
    llvm::Value* is_own = b_.CreateICmpULT(b_.CreateSub(body_.scalar(tasks->clamp), first_own_index_), own_indices_);
    emit_branch(b_, is_own, [&] { open_level(depth + 1); }, {});
  }

  void open_level(std::int32_t depth) {
    if (depth == std::ssize(kernel_.nest)) {
      share_prefetching();
      body_.store();
    } else if (depth < kernel_.task_levels) {
      enter_level(depth);
    } else if (const lower::LoopId loop = kernel_.nest[depth].loop; kernel_.loops[loop].unroll > 1) {
      for (std::int64_t turn = 0; turn < kernel_.loops[loop].unroll; ++turn)
        body_.bind_turn(loop, turn, [&] { open_level(depth + 1); });
    } else if (kernel_.nest[depth].count == 1) {
      counters_[depth] = b_.getInt64(0);
      enter_level(depth);
    } else {
      body_.hoist();
      if (is_ordered(depth) && !is_ordered(depth - 1)) body_.start_running();
      Carried none;
      emit_loop(b_, b_.getInt64(0), count_at(depth), is_ordered(depth) ? body_.running() : none,
                [&](llvm::Value* counter) {
                  counters_[depth] = counter;
                  enter_level(depth);
                });
    }
  }

  void enter_level(std::int32_t depth) {
    const lower::Level& level = kernel_.nest[depth];
    if (level.step != 1) {
      open_level(depth + 1);
      return;
    }
    llvm::Value* tile = counters_[depth];
    bool may_overshoot = false;
    for (std::int32_t outer = 0; outer < depth; ++outer) {
      const lower::Level& block = kernel_.nest[outer];
      if (block.loop != level.loop) continue;
      tile = b_.CreateNSWAdd(b_.CreateNSWMul(counters_[outer], parameters_.value_of(block.step)), tile);
      may_overshoot = parameters_.sizes_vary() || block.count * block.step != kernel_.loops[level.loop].tiles();
    }
    if (may_overshoot) {
      emit_branch(b_, b_.CreateICmpULT(tile, tilings_[level.loop].tiles), [&] { enter_tile(depth, tile); }, {});
    } else {
      enter_tile(depth, tile);
    }
  }

  void enter_tile(std::int32_t depth, llvm::Value* tile) {
    const lower::LoopId id = kernel_.nest[depth].loop;
    const lower::Loop& loop = kernel_.loops[id];
    const Tiling& tiling = tilings_[id];
    llvm::Value* end = loop.extent.is_constant() ? nullptr : parameters_.value_of(loop.extent);
    const auto inside = [&](const Tile& part) { body_.bind(id, part, [&] { open_below(depth); }); };
    const auto emit_large = [&] {
      llvm::Value* base = b_.CreateNSWMul(tile, number(tiling.large));
      // The last one is drawn back to end with the loop, and stores some rows a second time.
      if (end != nullptr && loop.rows > 1) base = smaller(base, b_.CreateNSWSub(end, number(tiling.large)));
      inside({base, 0, tiling.large});
    };
    const auto emit_small = [&] {
      const std::int64_t spare = tiling.large - tiling.small;
      if (end != nullptr) {
        llvm::Value* base = b_.CreateNSWMul(tile, number(tiling.small));
        inside({b_.CreateNSWAdd(base, b_.CreateNSWMul(tiling.large_tiles, number(spare))), 0, tiling.small, end});
        return;
      }
      const std::int64_t large_tiles = llvm::cast<llvm::ConstantInt>(tiling.large_tiles)->getSExtValue();
      inside(loop.lanes > 1 ? Tile{nullptr, large_tiles * tiling.large, tiling.small}
                            : Tile{b_.CreateNSWMul(tile, number(tiling.small)), large_tiles * spare, tiling.small});
    };
    if (tiling.large_tiles == tiling.tiles) {
      emit_large();
    } else if (tiling.large_tiles == number(0)) {
      emit_small();
    } else {
      emit_branch(b_, b_.CreateICmpULT(tile, tiling.large_tiles), emit_large, emit_small);
    }
  }

  /// What one turn of one tile prefetches, so that the tiles of a run fetch the next between them.
  llvm::Value* bytes_to_prefetch(const lower::Prefetch& prefetch) {
    llvm::Value* turns = number(1);
    for (const lower::LoopId loop : prefetch.depth)
      turns = b_.CreateNSWMul(turns, parameters_.value_of(kernel_.loops[loop].extent));
    for (std::size_t depth = prefetch.level; depth < kernel_.nest.size(); ++depth)
      turns = b_.CreateNSWMul(turns, count_at(depth));
    llvm::Value* bytes = divided_up(number(prefetch.elements * ir::size_of(kernel_.body[prefetch.load].dtype)), turns);
    // Where the count of tiles varies, a turn has room for one prefetch.
    return llvm::isa<llvm::Constant>(bytes) ? bytes : smaller(bytes, number(ir::kCacheLineBytes));
  }

  /// Numbers the tiles that share the prefetching of one run of weights.
  void share_prefetching() {
    if (!kernel_.prefetch) return;
    llvm::Value* index = number(0);
    for (std::size_t depth = kernel_.prefetch->level; depth < kernel_.nest.size(); ++depth)
      index = b_.CreateNSWAdd(b_.CreateNSWMul(index, count_at(depth)), counters_[depth]);
    body_.set_panel_share(index, prefetched_per_turn_);
  }

  Builder& b_;
  const lower::Kernel& kernel_;
  const Parameters& parameters_;
  BodyEmitter& body_;
  std::vector<llvm::Value*> counters_;
  std::vector<Tiling> tilings_;
  llvm::Value* prefetched_per_turn_ = nullptr;
  /// The part of the range of a scatter's index that the running tasks write.
  llvm::Value* first_own_index_ = nullptr;
  llvm::Value* own_indices_ = nullptr;
};

}  // namespace

void emit_kernel(llvm::Module& module, const std::string& name, const lower::Kernel& kernel, const ir::Target& target) {
  Builder b(module.getContext());
  auto* signature = llvm::FunctionType::get(b.getVoidTy(), {b.getPtrTy(), b.getInt64Ty(), b.getInt64Ty()}, false);
  auto* function = llvm::Function::Create(signature, llvm::Function::ExternalLinkage, name, module);
  function->setDoesNotThrow();
  function->addFnAttr("target-cpu", target.architecture);
  function->addFnAttr("target-features", target.features);
  function->addFnAttr("tune-cpu", target.tune_for);
  if (kernel.is_cold) {
    function->addFnAttr(llvm::Attribute::OptimizeNone);
    function->addFnAttr(llvm::Attribute::NoInline);
  }
  // Without these, LLVM splits 512-bit vectors in two for the CPUs that it thinks prefer that.
  function->addFnAttr("prefer-vector-width", "512");
  function->addFnAttr("min-legal-vector-width", "512");
  b.SetInsertPoint(llvm::BasicBlock::Create(module.getContext(), "", function));

  const Parameters parameters(b, kernel, function->getArg(0));
  BodyEmitter body(b, kernel, target, parameters);
  NestEmitter(b, kernel, parameters, body).emit(function->getArg(1), function->getArg(2));
  b.CreateRetVoid();
}

}  // namespace kiln::codegen
