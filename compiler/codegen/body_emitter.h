#pragma once

#include <llvm/ADT/STLFunctionalExtras.h>

#include <map>
#include <tuple>
#include <vector>

#include "compiler/codegen/control_flow.h"
#include "compiler/codegen/memory.h"
#include "compiler/codegen/parameters.h"
#include "compiler/lower/kernel.h"

namespace kiln::codegen {

/// The part of a loop's range that the code being emitted handles: `count` lanes or rows from `base + offset`.
struct Tile {
  llvm::Value* base = nullptr;
  std::int64_t offset = 0;
  std::int64_t count = 1;
  /// The loop's extent, where the tile may reach past it and only the running kernel can tell. Lanes past it are
  /// masked, and rows past it repeat the last one.
  llvm::Value* end = nullptr;
};

/// Emits a kernel's instructions on demand, once for each register of the current tile that they differ in. An
/// instruction is a vector only if it depends on a loop with lanes, and is repeated only along loops that it depends
/// on. A sum of products over a tile is thus a register-tiled contraction, and whatever uses it is the epilogue.
class BodyEmitter {
 public:
  BodyEmitter(Builder& builder, const lower::Kernel& kernel, const ir::Target& target, const Parameters& parameters);

  /// Runs `inside` with `loop` bound to `tile`. What it emits is forgotten afterwards.
  void bind(lower::LoopId loop, const Tile& tile, llvm::function_ref<void()> inside);

  /// The same for one turn of a loop that is written out. What does not depend on the loop serves the next turns too.
  void bind_turn(lower::LoopId loop, std::int64_t turn, llvm::function_ref<void()> inside);

  /// Computes now, before a loop begins, all that `root` needs and that depends on bound loops alone.
  void hoist(lower::InstrId root);

  /// The same for all that the store needs.
  void hoist();

  /// The value of an instruction that has no lanes, and whose loops are bound.
  llvm::Value* scalar(lower::InstrId id) { return value(id, {}); }

  /// Starts the kernel's running value anew, if it has one. The ordered loops carry it from turn to turn.
  void start_running();
  Carried& running() { return running_; }

  /// Computes and stores the kernel's value. Every loop of the nest must be bound.
  void store();

  /// Of the tiles that use one panel of weights, this is number `index`: each prefetches its share of the next.
  void set_panel_share(llvm::Value* index, llvm::Value* bytes_per_turn);

 private:
  /// One register of a tile.
  struct Slot {
    std::int64_t row = 0;
    std::int64_t vector = 0;
  };
  using Key = std::tuple<lower::InstrId, std::int64_t, std::int64_t>;

  [[nodiscard]] std::size_t depth_of(lower::LoopSet loops) const;
  [[nodiscard]] lower::LoopId lane_loop(lower::LoopSet loops) const;
  [[nodiscard]] std::int64_t width(lower::LoopSet loops) const;
  [[nodiscard]] std::vector<Slot> slots(lower::LoopSet loops) const;
  [[nodiscard]] std::int64_t active_lanes(lower::LoopSet loops, Slot slot) const;

  /// Null where all lanes are known.
  llvm::Value* lane_mask(lower::LoopSet loops, Slot slot);

  llvm::Value* value(lower::InstrId id, Slot slot);
  llvm::Value* wide_value(lower::InstrId id, Slot slot, std::int64_t lanes);
  llvm::Value* compute(const lower::Instr& instr, Slot slot);
  llvm::Value* position(const Tile& tile, std::int64_t step, bool is_row);
  llvm::Value* counter(const lower::Instr& instr, Slot slot);
  llvm::Value* divide(const lower::Instr& instr, llvm::Value* dividend);
  llvm::Value* index_value(const lower::Affine& index, Slot slot);
  llvm::Value* first_lane(const lower::Affine& index, std::int64_t row, std::int64_t& constant);
  Access access(std::int64_t parameter, ir::DType dtype, const lower::Affine& index, Slot slot);

  /// Emits a loop over the tile's rows, in which the tile has one. With `hoists`, what the store needs for all comes
  /// first.
  void for_each_row(llvm::function_ref<void(llvm::Value*)> body, bool hoists);
  void store_tile();
  void write_journal(Access overwritten, Slot slot);

  void reduce(lower::InstrId id);
  void reduce_over(const lower::Instr& instr, std::size_t depth, Carried& sums, llvm::Value* totals);
  void emit_blocks(const lower::Instr& instr, const lower::Loop& loop, llvm::Value* rounds, Carried& sums,
                   llvm::Value* totals, llvm::function_ref<void(llvm::Value*)> round);
  void accumulate(const lower::Instr& instr, std::span<llvm::Value*> sums);
  llvm::Value* combine(const lower::Instr& instr, llvm::Value* left, llvm::Value* right);
  void reduce_ragged(const lower::Instr& instr, Carried& sums);
  void prefetch_vectors(std::int64_t parameter, ir::DType dtype, const lower::Affine& index);
  void prefetch_weights(const lower::Instr& reduce);
  void prefetch_epilogue();

  Builder& b_;
  const lower::Kernel& kernel_;
  const ir::Target& target_;
  const Parameters& parameters_;
  lower::LoopSet lane_loops_ = 0;
  lower::LoopSet row_loops_ = 0;
  lower::LoopSet bound_ = 0;
  /// A loop that `loads_by_lane`, while a whole round of its turns is emitted.
  lower::LoopSet loops_by_lane_ = 0;
  std::vector<Tile> tiles_;
  /// How deep each bound loop is nested, or 0 where its tile is a constant.
  std::vector<std::size_t> depths_;
  /// What has been emitted and dominates the insertion point, with the innermost binding's last.
  std::vector<std::map<Key, llvm::Value*>> scopes_{1};
  /// By vector of the tile.
  Carried running_;
  llvm::Value* panel_share_ = nullptr;
  llvm::Value* prefetched_per_turn_ = nullptr;
};

}  // namespace kiln::codegen
