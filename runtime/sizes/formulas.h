#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "compiler/ir/recording.h"

/// Guesses how a trace depends on its sizes, from a few runs of it.
///
/// An *open* trace stands for all runs of the same ops. Each of its sizes and integer arguments is a `Symbol`
/// expression whose value is a position, and a run is then just its list of integers.
namespace kiln::runtime {

/// Its values' sizes in order, and then its nodes' integer arguments.
ir::Shape integers_of(const ir::Recording& recording);
/// With the positions of `integers_of`.
ir::Trace open_trace_of(const ir::Recording& recording);

/// A formula for each integer of an open trace. It gave those of the runs that it was fitted to, and is a guess for all
/// others.
class Formulas {
 public:
  enum class Symbols : std::uint8_t {
    /// As in a trace that is saved.
    InputSizes,
    /// Any integer that nothing before it explains.
    AsNeeded,
  };

  /// The first of `runs` is the example. Nothing where they do not differ, or no formula is found for an integer.
  static std::optional<Formulas> fit(const ir::Trace& open, std::span<const ir::Shape> runs, Symbols symbols);

  /// The open trace with the formulas in it. Its symbols have neither names nor limits.
  [[nodiscard]] const ir::Trace& trace() const { return trace_; }
  [[nodiscard]] ir::Shape symbols_in(std::span<const std::int64_t> run) const;
  /// Whether the formulas give the integers of this run.
  [[nodiscard]] bool explain(std::span<const std::int64_t> run) const;

 private:
  ir::Trace trace_;
  /// For each symbol, a position that has its value.
  std::vector<std::size_t> roots_;
  std::vector<ir::Expression> distinct_;
  /// For each position, its place in `distinct_`.
  std::vector<std::size_t> chosen_;
};

/// A digest of which values share memory, and of the order in which each one's dimensions lie. A plan for many sizes
/// takes both from one recording, but an op may choose them by size.
std::uint64_t arrangement_of(const ir::Recording& recording);

/// Whether `recording` is what `symbolic` gives for these values of its symbols.
bool is_instance_of(const ir::Recording& recording, const ir::Trace& symbolic, std::span<const std::int64_t> symbols);

}  // namespace kiln::runtime
