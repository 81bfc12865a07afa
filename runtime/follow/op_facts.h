#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <cstdint>

#include "compiler/ir/dtype.h"
#include "compiler/ir/trace.h"

namespace kiln::follow {

/// What the follower knows of an operator before it looks at the arguments.
struct OpFacts {
  enum class Kind : std::uint8_t {
    /// The compiler has a decomposition for it.
    Computes,
    MakesViews,
    /// It looks only at its tensors' sizes and dtypes.
    ReadsNoElements,
    /// It gives the caller's code a number or a flag, on which that may branch. A custom op may do so unseen.
    ReadsToHost,
    Other,
  };
  /// Which of its scalars can change from call to call without changing what it raises or the result's layout.
  enum class Scalars : std::uint8_t { None, OnFloats, OnFloatsAndIntegers };

  Kind kind = Kind::Other;
  Scalars scalars = Scalars::None;
  /// The sizes of its results may depend on values.
  bool sizes_may_vary = false;
  bool is_transpose = false;
  bool is_dropout = false;
  bool makes_seed = false;
  std::size_t argument_count = 0;
  std::size_t return_count = 0;
  /// A bit for each argument whose memory or layout it may change.
  std::uint64_t writes = 0;
  /// A bit for each argument of type `Scalar`.
  std::uint64_t scalar_arguments = 0;
  /// A bit for each argument whose integers may be sizes or positions, and not the numbers of dimensions.
  std::uint64_t size_arguments = 0;
};

/// The last bit stands for all later arguments too.
constexpr std::uint64_t bit_of(std::size_t argument) { return std::uint64_t{1} << std::min<std::size_t>(argument, 63); }

OpFacts facts_of(const c10::OperatorHandle& op);

/// Whether such a call raises an error for some values of its tensors, as for an index that is out of range.
bool may_reject_values(const ir::TraceNode& call, ir::DType result);

}  // namespace kiln::follow
