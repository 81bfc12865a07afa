#include "compiler/codegen/emit_kernel.h"

#include <llvm/IR/Module.h>

#include <algorithm>

#include "compiler/codegen/body_emitter.h"

namespace kiln::codegen {
namespace {

/// Emits the loops around a kernel's store.
class NestEmitter {
 public:
  NestEmitter(Builder& builder, const lower::Kernel& kernel, BodyEmitter& body)
      : b_(builder), kernel_(kernel), body_(body), counters_(kernel.nest.size()) {}

  void emit(llvm::Value* first_task, llvm::Value* end_task) {
    if (kernel_.task_levels == 0) {
      open_level(0);
      return;
    }
    body_.hoist(kernel_.value);
    Carried none;
    emit_loop(b_, first_task, end_task, none, [&](llvm::Value* task) {
      for (std::size_t depth = kernel_.task_levels - 1; depth > 0; --depth) {
        llvm::Value* count = b_.getInt64(kernel_.nest[depth].count);
        counters_[depth] = b_.CreateURem(task, count);
        task = b_.CreateUDiv(task, count);
      }
      counters_[0] = task;
      open_level(0);
    });
  }

 private:
  void open_level(std::int32_t depth) {
    if (depth == std::ssize(kernel_.nest)) {
      share_prefetching();
      body_.store();
    } else if (depth < kernel_.task_levels) {
      enter_level(depth);
    } else if (const lower::LoopId loop = kernel_.nest[depth].loop; kernel_.loops[loop].unroll > 1) {
      for (std::int64_t turn = 0; turn < kernel_.loops[loop].extent; ++turn)
        body_.bind_turn(loop, turn, [&] { open_level(depth + 1); });
    } else if (kernel_.nest[depth].count == 1) {
      counters_[depth] = b_.getInt64(0);
      enter_level(depth);
    } else {
      body_.hoist(kernel_.value);
      Carried none;
      emit_loop(b_, b_.getInt64(0), b_.getInt64(kernel_.nest[depth].count), none, [&](llvm::Value* counter) {
        counters_[depth] = counter;
        enter_level(depth);
      });
    }
  }

  void enter_level(std::int32_t depth) {
    const lower::Level& level = kernel_.nest[depth];
    if (level.step > 1) {
      open_level(depth + 1);
      return;
    }
    llvm::Value* tile = counters_[depth];
    std::int64_t reach = level.count;
    for (std::int32_t outer = 0; outer < depth; ++outer) {
      const lower::Level& block = kernel_.nest[outer];
      if (block.loop != level.loop) continue;
      tile = b_.CreateNSWAdd(b_.CreateNSWMul(counters_[outer], b_.getInt64(block.step)), tile);
      reach = block.count * block.step;
    }
    const std::int64_t tiles = kernel_.loops[level.loop].tiles();
    if (reach == tiles) {
      enter_tile(depth, tile);
    } else {
      emit_branch(b_, b_.CreateICmpULT(tile, b_.getInt64(tiles)), [&] { enter_tile(depth, tile); }, {});
    }
  }

  /// Tiles come in at most two sizes. Lanes end in one short tile. Rows are shared out evenly instead, since a tile of
  /// few rows would wait on its own sums.
  void enter_tile(std::int32_t depth, llvm::Value* tile) {
    const lower::LoopId id = kernel_.nest[depth].loop;
    const lower::Loop& loop = kernel_.loops[id];
    const std::int64_t tiles = loop.tiles();
    const bool has_lanes = loop.lanes > 1;
    const std::int64_t large = has_lanes ? loop.lanes : ir::ceil_div(loop.extent, tiles);
    const std::int64_t small = has_lanes ? loop.extent % large : large - 1;
    const std::int64_t large_tiles = has_lanes ? loop.extent / large : loop.extent - small * tiles;

    const auto inside = [&](llvm::Value* base, std::int64_t offset, std::int64_t count) {
      body_.bind(id, {base, offset, count}, [&] { open_level(depth + 1); });
    };
    const auto emit_large = [&] { inside(b_.CreateNSWMul(tile, b_.getInt64(large)), 0, large); };
    const auto emit_small = [&] {
      if (has_lanes) {
        inside(nullptr, large_tiles * large, small);
      } else {
        inside(b_.CreateNSWMul(tile, b_.getInt64(small)), large_tiles, small);
      }
    };
    if (large_tiles == tiles) {
      emit_large();
    } else if (large_tiles == 0) {
      emit_small();
    } else {
      emit_branch(b_, b_.CreateICmpULT(tile, b_.getInt64(large_tiles)), emit_large, emit_small);
    }
  }

  /// Numbers the tiles that share the prefetching of one run of weights.
  void share_prefetching() {
    if (!kernel_.prefetch) return;
    llvm::Value* index = b_.getInt64(0);
    std::int64_t tiles = 1;
    for (auto depth = std::ssize(kernel_.nest); depth-- > kernel_.prefetch->level;) {
      index = b_.CreateNSWAdd(index, b_.CreateNSWMul(counters_[depth], b_.getInt64(tiles)));
      tiles *= kernel_.nest[depth].count;
    }
    body_.set_panel_share(index, tiles);
  }

  Builder& b_;
  const lower::Kernel& kernel_;
  BodyEmitter& body_;
  std::vector<llvm::Value*> counters_;
};

}  // namespace

void emit_kernel(llvm::Module& module, const std::string& name, const lower::Kernel& kernel, const ir::Target& target) {
  Builder b(module.getContext());
  auto* signature = llvm::FunctionType::get(b.getVoidTy(), {b.getPtrTy(), b.getInt64Ty(), b.getInt64Ty()}, false);
  auto* function = llvm::Function::Create(signature, llvm::Function::ExternalLinkage, name, module);
  function->setDoesNotThrow();
  function->addFnAttr("target-cpu", target.architecture);
  function->addFnAttr("tune-cpu", target.tune_for);
  // Without these, LLVM splits 512-bit vectors in two for the CPUs that it thinks prefer that.
  function->addFnAttr("prefer-vector-width", "512");
  function->addFnAttr("min-legal-vector-width", "512");
  b.SetInsertPoint(llvm::BasicBlock::Create(module.getContext(), "", function));

  std::int64_t count = 1;
  for (const lower::Instr& instr : kernel.body) {
    if (instr.kind == lower::Instr::Kind::Load) count = std::max(count, instr.number + 1);
  }
  std::vector<llvm::Value*> parameters;
  parameters.reserve(count);
  for (std::int64_t i = 0; i < count; ++i) {
    parameters.push_back(b.CreateLoad(b.getPtrTy(), b.CreateConstGEP1_64(b.getPtrTy(), function->getArg(0), i)));
  }

  BodyEmitter body(b, kernel, target, std::move(parameters));
  NestEmitter(b, kernel, body).emit(function->getArg(1), function->getArg(2));
  b.CreateRetVoid();
}

}  // namespace kiln::codegen
