#pragma once

#include <exception>
#include <span>
#include <vector>

#include "compiler/ir/layout.h"
#include "compiler/ir/trace.h"

/// The search behind `Formulas`.
namespace kiln::runtime {

struct Unexplained : std::exception {
  std::size_t position = 0;
  /// It is a size of a tensor that no node defines.
  bool is_given = false;
};

/// A symbol without a name or a limit.
ir::Symbol symbol_like(std::int64_t example);

/// A formula for each position, in which symbol `i` is the integer at `roots[i]`. It `guesses_boldly` where a formula
/// that the runs can hardly refute is better than none. Throws `Unexplained` for the first integer that has none.
std::vector<ir::Expression> fit_integers(const ir::Trace& open, std::span<const ir::Shape> runs,
                                         std::span<const std::size_t> roots, bool guesses_boldly);

}  // namespace kiln::runtime
