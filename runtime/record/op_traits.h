#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>

#include <cstdint>
#include <vector>

namespace c10 {
class OperatorHandle;
}

namespace kiln::record {

/// What the recorder must know of an ATen call beyond what it can observe.
struct OpTraits {
  enum class Role : std::uint8_t {
    Ordinary,
    Ignored,      ///< It gives only what the signature already fixes, or serves the profiler.
    Literal,      ///< `lift_fresh`: it announces a tensor that was filled from host data.
    Unfilled,     ///< It allocates memory and leaves it as it is.
    ShapeOnly,    ///< It never reads its tensors' elements.
    ResolveConj,  ///< With the next, all that `tolist()` and `numpy()` show of themselves.
    ResolveNeg,
    SteeredView,   ///< A view whose place depends on the values of a second tensor.
    AbsoluteView,  ///< A view at an offset from the start of the allocation, not of its tensor.
    AssignsData,   ///< All that `t.data = u` shows of itself.
    Unsupported,   ///< It moves tensors to other memory, reaches outside them, or drives autograd.
  };
  struct Write {
    std::size_t argument = 0;
    /// The schema says so, and eager therefore moves the tensor's version counter.
    bool declared = true;
  };

  Role role = Role::Ordinary;
  std::vector<Write> writes;
  bool random = false;
  /// It changes a tensor's sizes, strides or history in place.
  bool changes_metadata = false;
  bool sizes_depend_on_values = false;
  /// It is not ATen's, so its schema and tags are not trusted to be complete.
  bool custom = false;
};

/// What the op's name alone tells.
OpTraits::Role role_of(const c10::FunctionSchema& schema);
/// Whether the schema says that the op writes to this argument.
bool is_written(const c10::Argument& formal);

OpTraits traits_of(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments);

/// Whether the op reads lengths or sizes straight from a tensor's memory, and hands them to its parts as numbers. A
/// recording of those parts would hold for these values alone.
bool is_steered_by_values(const c10::FunctionSchema& schema);

}  // namespace kiln::record
