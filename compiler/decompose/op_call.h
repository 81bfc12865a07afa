#pragma once

#include <exception>
#include <functional>
#include <initializer_list>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "compiler/decompose/storages.h"

namespace kiln::decompose {

/// Thrown by a decomposition that does not cover its arguments. The op then runs as an ATen step.
class Unsupported : public std::exception {};

inline void support_only(bool covered) {
  if (!covered) throw Unsupported();
}

/// One node of a trace, as its decomposition sees it. Arguments go by their names in the op's schema, and asking for
/// one that is missing or of another kind throws `Unsupported`. Eager has run the call, so its arguments are valid.
///
/// It shows float16 and bfloat16 as float32, unless a function says otherwise.
class OpCall {
 public:
  OpCall(ir::Graph& graph, const Storages& storages, const ir::Recording& recording, std::int32_t node,
         ir::DType default_dtype)
      : graph_(graph), storages_(storages), recording_(recording), node_(node), default_dtype_(default_dtype) {}

  [[nodiscard]] ir::Graph& graph() const { return graph_; }

  /// Whether the argument is there and is not None.
  [[nodiscard]] bool has(std::string_view name) const;
  [[nodiscard]] bool is_tensor(std::string_view name) const;
  /// Whether it is a number that each call gives anew. Only `operand` and `promoted` can take one.
  [[nodiscard]] bool is_parameter(std::string_view name) const;
  [[nodiscard]] bool is_text(std::string_view name) const;

  [[nodiscard]] ir::Value tensor(std::string_view name) const;
  /// Of a tensor whose elements the op does not need.
  [[nodiscard]] const ir::Sizes& shape_of(std::string_view name) const;
  [[nodiscard]] ir::Value self() const { return tensor("self"); }
  [[nodiscard]] std::optional<ir::Value> optional_tensor(std::string_view name) const;
  /// Leaves out tensors that have no elements.
  [[nodiscard]] std::vector<ir::Value> tensors(std::string_view name) const;
  [[nodiscard]] std::vector<std::optional<ir::Value>> optional_tensors(std::string_view name) const;
  /// A tensor or a number, as `dtype`.
  [[nodiscard]] ir::Value operand(std::string_view name, ir::DType dtype) const;
  /// The dtype that eager computes in for these tensors and numbers. Those that are None do not count.
  [[nodiscard]] ir::DType promoted(std::initializer_list<std::string_view> names) const {
    return widened(common_dtype(names));
  }
  /// The same, where that may be a half.
  [[nodiscard]] ir::DType common_dtype(std::initializer_list<std::string_view> names) const;
  /// `x` in another dtype, as the op reads an argument or stores a result.
  [[nodiscard]] ir::Value convert(ir::Value x, ir::DType dtype) const;

  /// Those that return plain numbers fix the symbols of an argument that varies.
  [[nodiscard]] ir::Number number(std::string_view name) const;
  [[nodiscard]] double real(std::string_view name) const;
  [[nodiscard]] std::int64_t integer(std::string_view name) const;
  [[nodiscard]] bool flag(std::string_view name) const { return has(name) && integer(name) != 0; }
  [[nodiscard]] std::string_view text(std::string_view name) const;
  /// A list, or one integer as a list of one.
  [[nodiscard]] ir::Sizes sizes(std::string_view name) const;
  [[nodiscard]] ir::Size size(std::string_view name) const { return sizes(name).at(0); }
  [[nodiscard]] ir::Dims integers(std::string_view name) const;
  /// A list in which one integer stands for `count` of it.
  [[nodiscard]] ir::Sizes sizes(std::string_view name, std::int64_t count) const;
  [[nodiscard]] std::vector<double> reals(std::string_view name) const;

  [[nodiscard]] ir::DType result_dtype() const { return widened(stored_dtype()); }
  /// The same, where that may be a half.
  [[nodiscard]] ir::DType stored_dtype() const { return recording_.values[result()].dtype; }
  [[nodiscard]] const ir::Sizes& result_shape() const { return storages_.geometry().values[result()].sizes; }
  /// Of those for each of the schema's results, the values for the results that the call gave. Each is made on demand.
  [[nodiscard]] std::vector<ir::Value> as_given(std::initializer_list<std::function<ir::Value()>> results) const;
  /// What an op that returns an integer or a bool gave when it was recorded.
  [[nodiscard]] std::int64_t recorded_integer() const;

  /// Whether the argument is a weight that the plan may fold.
  [[nodiscard]] bool is_weight(std::string_view name) const;
  /// The call of `op` that takes this one's result as `argument`, where nothing else sees that result.
  [[nodiscard]] std::optional<OpCall> only_user(std::string_view op, std::string_view argument) const;
  /// This call's result is to be that of `user`, which is then left with nothing to do.
  void absorb(const OpCall& user) { absorbed_ = user.node_; }
  [[nodiscard]] std::optional<std::int32_t> absorbed() const { return absorbed_; }

  /// For an op's in-place form: all of the storage that it writes, in `stored_dtype`, and where `self` lies in that.
  [[nodiscard]] std::optional<std::pair<ir::Value, ir::Placement>> written_storage() const;
  /// That storage is to hold `contents`, of which the result is a view.
  void replace_storage(ir::Value contents) { replaced_storage_ = contents; }
  [[nodiscard]] std::optional<ir::Value> replaced_storage() const { return replaced_storage_; }

  /// The argument, which is a running statistic, is to hold `value` after the call.
  void update_statistic(std::string_view name, ir::Value value);
  [[nodiscard]] const std::vector<std::pair<ir::ValueId, ir::Value>>& statistics() const { return statistics_; }

  /// Eager raises an error unless `condition` holds in every element.
  void require(ir::Value condition) { add_guard(condition, true); }
  /// The rest of the trace holds only where `condition` does.
  void expect(ir::Value condition) { add_guard(condition, false); }
  /// The `Guard` nodes asked for, which are added once the decomposition has succeeded.
  [[nodiscard]] const std::vector<ir::Node>& guards() const { return guards_; }

 private:
  [[nodiscard]] const ir::Argument& argument(std::string_view name) const;
  [[nodiscard]] ir::Value read(const ir::Argument& argument) const;
  [[nodiscard]] ir::ValueId result() const;
  [[nodiscard]] bool stays_in_one_half() const;

  [[nodiscard]] ir::Number number_in(const ir::Argument& argument) const;
  void add_guard(ir::Value condition, bool fault);

  ir::Graph& graph_;
  const Storages& storages_;
  const ir::Recording& recording_;
  std::int32_t node_;
  ir::DType default_dtype_;
  std::vector<ir::Node> guards_;
  std::vector<std::pair<ir::ValueId, ir::Value>> statistics_;
  std::optional<std::int32_t> absorbed_;
  std::optional<ir::Value> replaced_storage_;
};

}  // namespace kiln::decompose
