#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "compiler/ir/graph.h"

namespace kiln::lower {

using ir::Size;

using InstrId = std::int32_t;
using LoopId = std::int32_t;
/// Bit `i` stands for loop `i`.
using LoopSet = std::uint64_t;

constexpr LoopId kMaxLoops = 64;
constexpr LoopSet loop_bit(LoopId loop) { return loop < 0 ? 0 : LoopSet{1} << loop; }

/// A constant plus multiples of integer instructions, sorted by instruction.
struct Affine {
  struct Term {
    InstrId instr = 0;
    Size coefficient;
    bool operator==(const Term&) const = default;
  };
  Size constant;
  std::vector<Term> terms;

  void add(const Affine& other, Size factor);
  bool operator==(const Affine&) const = default;
  /// For sorted containers.
  bool operator<(const Affine& other) const;
};

/// One scalar of a kernel. It has no place in the loop nest: it is computed as soon as its `loops` are bound.
struct Instr {
  enum class Kind : std::uint8_t {
    Counter,    ///< Of loop `number`.
    Constant,   ///< `value`.
    Parameter,  ///< The call's own number `number`.
    Index,      ///< `index`, as a number.
    Quotient,   ///< `index`, which is not negative, over `divisor`.
    Remainder,  ///< What that division leaves.
    Clamp,      ///< The operand, brought into [0, extent).
    Load,       ///< Element `index` of parameter `number`.
    Scalar,     ///< `op` of the operands.
    Pick,       ///< Operand number `index`, whose loops are written out so that it is a constant.
    Reduce,     ///< `op` of the operand over the loops in `over`. `number` is `ir::Reduce::tile_width`.
                ///< Two more operands say where its one loop begins and ends, if that is ragged.
    Running,    ///< `op` of the operand over the turns that the kernel's `ordered` loops have made so far.
  };
  Kind kind = Kind::Constant;
  ir::DType dtype = ir::DType::Int64;
  ir::ScalarOp op = ir::ScalarOp::Cast;
  ir::Number value;
  Affine index;
  std::int64_t number = 0;
  Size divisor;
  /// An instruction that can be a term of an `Affine` lies in [0, extent).
  Size extent;
  std::vector<InstrId> operands;
  std::vector<LoopId> over;
  /// The loops that it depends on.
  LoopSet loops = 0;
  /// For a load: a partial vector may be read whole, as the buffer goes on past it.
  bool may_overread = false;
  /// For a load in a ragged loop: it is also prefetched this many turns before, whichever run it is then in.
  std::int64_t lookahead = 0;

  [[nodiscard]] LoopSet own_loops() const;
};

constexpr std::int64_t kTurnsInARegister = 4;

/// A loop handles a tile of its range at a time: `lanes` in vectors, or up to `rows` side by side in registers.
struct Loop {
  Size extent = 1;
  std::int64_t lanes = 1;
  /// The lanes of one vector, of which `lanes` is a multiple.
  std::int64_t vector_width = 1;
  std::int64_t rows = 1;
  /// How many turns are written out in one. For a loop of the nest, 1 or all.
  std::int64_t unroll = 1;
  /// For a contraction's innermost loop: its turns add to this many sets of sums in turn, so that none waits on the
  /// last.
  std::int64_t chains = 1;
  /// For one loop of a long sum: after at most this many turns the sums move into totals, and start small again.
  std::int64_t block = 0;
  /// For a contraction's innermost loop: one load gets a row's factors for `kTurnsInARegister` turns.
  bool loads_by_lane = false;
  /// For the rows of a tile: their sums go to the stack, and a loop does the epilogue for one row at a time.
  bool has_rolled_epilogue = false;
  /// Its range is data, and `extent` is only a guess at its length.
  bool is_ragged = false;

  [[nodiscard]] Size tiles() const;
  /// Where the extent varies, tiles overlap or repeat their last row, and so store some rows twice.
  [[nodiscard]] bool may_repeat_rows() const { return rows > 1 && !extent.is_constant(); }
  /// Where the extent varies, tiles have `rows` rows or this many.
  [[nodiscard]] std::int64_t fewer_rows() const { return (2 * rows + 2) / 3; }
};

/// One level of the nest around the store. Its counter moves `loop` on by `step` tiles. A loop that is blocked for the
/// cache has two levels, and the inner one has step 1.
struct Level {
  LoopId loop = 0;
  Size count = 1;
  Size step = 1;
};

/// The nest's levels from `level` in use one run of packed weights, and between them fetch the next run.
struct Prefetch {
  InstrId load = 0;
  std::int32_t level = 0;
  std::int64_t elements = 0;
  /// The loops of the sum, outermost first.
  std::vector<LoopId> depth;
};

/// Tasks for a scatter that has no loop to share. Each goes through all the indices, and writes at those in its own
/// part of their range. So an element receives its values in one order, however many tasks there are.
struct IndexTasks {
  InstrId clamp = 0;
  Size count;
};

/// Two more parameters, from `parameter` on, in which a scatter notes at `position` what it overwrites: the element's
/// index in the destination, and what it held.
struct Journal {
  Affine position;
  /// 0 where it keeps none.
  std::int64_t parameter = 0;
};

/// A loop nest that stores one value. Parameter 0 is the destination, and the other buffers but a journal's are only
/// read. After them come the values of its `variable_sizes`, and then the bits of its `Parameter` instructions.
struct Kernel {
  std::vector<Instr> body;
  std::vector<Loop> loops;
  InstrId value = 0;
  Affine destination;
  std::vector<Level> nest;
  /// The outer levels, which are numbered together as tasks. A call runs any range of them.
  std::int32_t task_levels = 0;
  std::optional<Prefetch> prefetch;
  /// The loops of the nest whose turns meet in one element or one running value. They keep their order, and have
  /// neither lanes nor tasks.
  LoopSet ordered = 0;
  /// As in `ir::Scatter`.
  std::optional<ir::ScalarOp> combine;
  std::optional<IndexTasks> index_tasks;
  Journal journal;
  /// It runs so seldom and briefly that LLVM would spend more on optimising it than that could save.
  bool is_cold = false;

  [[nodiscard]] Size tasks() const;
  /// The product of the loops' typical extents.
  [[nodiscard]] double iterations(LoopSet set) const;
  [[nodiscard]] LoopSet loops_of(const Affine& index) const;
  [[nodiscard]] Size lowest(const Affine& index) const;
  [[nodiscard]] Size highest(const Affine& index) const;
  /// How far `index` moves from one lane of `loop` to the next, or nothing where that is no constant.
  [[nodiscard]] std::optional<std::int64_t> stride(const Affine& index, LoopId loop) const;
};

/// Each size in the kernel that is a formula, once. Machine code knows no more of them than their values.
ir::Sizes variable_sizes(const Kernel& kernel);

/// Kernels with the same text are the same kernel.
std::string to_text(const Kernel& kernel);

}  // namespace kiln::lower
