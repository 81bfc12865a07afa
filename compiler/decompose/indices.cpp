#include "compiler/decompose/indices.h"

namespace kiln::decompose {

Value unexpanded(Value x) {
  const Sizes strides = x.layout().strides;
  for (std::int64_t d = 0; d < x.rank(); ++d) {
    if (strides[d] == 0) x = slice(x, d, 0, 1);
  }
  return x;
}

Value checked(OpCall& call, Value indices, Size extent, bool wraps) {
  support_only(indices.dtype() == DType::Int64 || indices.dtype() == DType::Int32);
  Value distinct = cast(unexpanded(indices), DType::Int64);
  if (wraps) distinct = where(less(distinct, 0), distinct + extent, distinct);
  call.require(less_equal(0, distinct) & less(distinct, extent));
  return broadcast_to(distinct, indices.shape());
}

// NumPy's rule: the indices' dimensions replace those indexed if these are neighbours, and otherwise come first.
Places advanced_places(OpCall& call, Value x) {
  const std::vector<std::optional<Value>> given = call.optional_tensors("indices");
  Places places;
  Sizes indexed;
  for (std::int64_t d = 0; d < x.rank(); ++d) {
    const std::optional<Value> index = d < std::ssize(given) ? given[d] : std::nullopt;
    if (index) {
      places.dims.push_back(d);
      places.indices.push_back(checked(call, *index, x.size(d), true));
      indexed = ir::broadcast_shapes(indexed, index->shape());
    } else {
      places.kept.push_back(d);
      places.shape.push_back(x.size(d));
    }
  }
  const Dims& dims = places.dims;
  support_only(!dims.empty());
  const std::int64_t first = dims.back() - dims.front() + 1 == std::ssize(dims) ? dims.front() : 0;
  for (Value& index : places.indices) {
    Sizes shape = index.shape();
    shape.insert(shape.end(), places.kept.size() - first, 1);
    index = reshape(index, shape);
  }
  places.kept.insert(places.kept.begin() + first, indexed.size(), -1);
  places.shape.insert(places.shape.begin() + first, indexed.begin(), indexed.end());
  return places;
}

}  // namespace kiln::decompose
