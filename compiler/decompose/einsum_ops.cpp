#include <algorithm>
#include <string>

#include "compiler/decompose/formulas.h"
#include "compiler/decompose/op_table.h"

namespace kiln::decompose {
namespace {

/// One character for each dimension. Those under an ellipsis count down to 1, which is no letter's code.
using Labels = std::string;
constexpr std::int64_t kMostUnnamedDims = 'A' - 1;

/// An array with a label for each dimension. No label comes twice, and no dimension has size 1.
struct Term {
  Value value;
  Labels labels;
};

bool has_label(const Labels& labels, char label) { return labels.find(label) != Labels::npos; }

/// Those of `labels` that are among `others`, or those that are not.
Labels filtered(Labels labels, const Labels& others, bool among) {
  std::erase_if(labels, [&](char label) { return has_label(others, label) != among; });
  return labels;
}

Labels unnamed_labels(std::int64_t count) {
  support_only(count <= kMostUnnamedDims);
  Labels labels;
  for (std::int64_t i = count; i > 0; --i) labels += static_cast<char>(i);
  return labels;
}

Labels with_ellipsis_spelled(Labels labels, std::int64_t rank) {
  const std::size_t place = labels.find("...");
  return place == Labels::npos ? labels : labels.replace(place, 3, unnamed_labels(rank - std::ssize(labels) + 3));
}

/// A dimension of size 1 broadcasts, so it is dropped. A label that comes twice takes a diagonal.
Term term_of(Value x, const Labels& labels) {
  const Sizes strides = ir::strides_in_order(x.shape());
  ir::Placement layout;
  Labels kept;
  for (std::size_t d = 0; d < labels.size(); ++d) {
    if (x.shape()[d] == 1) continue;
    if (!has_label(kept, labels[d])) {
      kept += labels[d];
      layout.sizes.push_back(x.shape()[d]);
      layout.strides.emplace_back(0);
    }
    layout.strides[kept.find(labels[d])] += strides[d];
  }
  return {view(x, layout), kept};
}

/// With one dimension for each of `labels`, of size 1 where the term lacks it.
Value arranged(const Term& term, const Labels& labels) {
  const Sizes strides = ir::strides_in_order(term.value.shape());
  ir::Placement layout;
  for (const char label : labels) {
    const std::size_t d = term.labels.find(label);
    layout.sizes.push_back(d == Labels::npos ? 1 : term.value.shape()[d]);
    layout.strides.push_back(d == Labels::npos ? 0 : strides[d]);
  }
  return view(term.value, layout);
}

Term summed_down_to(const Term& term, const Labels& needed) {
  Dims dims;
  for (const char label : filtered(term.labels, needed, false)) {
    dims.push_back(static_cast<std::int64_t>(term.labels.find(label)));
  }
  return term_of(sum(term.value, dims), term.labels);
}

Term multiplied(Term a, Term b, const Labels& needed) {
  a = summed_down_to(a, needed + b.labels);
  b = summed_down_to(b, needed + a.labels);
  const Labels shared = filtered(a.labels, b.labels, true);
  const Labels batch = filtered(shared, needed, true);
  const Labels depth = filtered(shared, needed, false);
  const Labels rows = filtered(a.labels, shared, false);
  const Labels columns = filtered(b.labels, shared, false);
  const Labels all = batch + rows + columns;
  if (depth.empty()) return {arranged(a, all) * arranged(b, all), all};

  const auto matrices = [&](const Term& term, const Labels& down, const Labels& across) {
    return reshape(arranged(term, batch + down + across),
                   {arranged(term, batch).count(), arranged(term, down).count(), arranged(term, across).count()});
  };
  const Sizes shape = ir::broadcast_shapes(arranged(a, all).shape(), arranged(b, all).shape());
  return {reshape(matrix_product(matrices(a, rows, depth), matrices(b, depth, columns)), shape), all};
}

/// Multiplies from left to right.
Value sum_of_products(const std::vector<Term>& terms, const Labels& output) {
  Term product = terms.front();
  for (std::size_t i = 1; i < terms.size(); ++i) {
    Labels needed = output;
    for (std::size_t later = i + 1; later < terms.size(); ++later) needed += terms[later].labels;
    product = multiplied(product, terms[i], needed);
  }
  return arranged(summed_down_to(product, output), output);
}

/// Without an arrow, the result has the ellipsis and then the letters that come once, in order.
Labels implied_output(const std::string& equation) {
  Labels once;
  for (const char label : equation) {
    if (label >= 'A' && std::ranges::count(equation, label) == 1) once += label;
  }
  std::ranges::sort(once);
  return "..." + once;
}

Results einsum(OpCall& call) {
  std::string equation(call.text("equation"));
  std::erase(equation, ' ');
  const std::size_t arrow = equation.find("->");
  const Labels output = arrow == Labels::npos ? implied_output(equation) : equation.substr(arrow + 2);
  std::string inputs = equation.substr(0, arrow) + ',';
  const std::vector<Value> operands = call.tensors("tensors");
  // A path is a better order than left to right.
  support_only(std::ranges::count(inputs, ',') == std::ssize(operands) && !call.has("path"));

  std::vector<Term> terms;
  for (const Value& operand : operands) {
    support_only(is_float(operand.dtype()) && operand.dtype() == call.result_dtype());
    const std::size_t comma = inputs.find(',');
    terms.push_back(term_of(operand, with_ellipsis_spelled(inputs.substr(0, comma), operand.rank())));
    inputs.erase(0, comma + 1);
  }
  return sum_of_products(terms, with_ellipsis_spelled(output, std::ssize(call.result_shape())));
}

Value contracted(Value a, Value b, const Dims& a_dims, const Dims& b_dims) {
  const Labels all = unnamed_labels(a.rank() + b.rank());
  const Labels left = all.substr(0, a.rank());
  Labels right = all.substr(a.rank());
  for (std::size_t i = 0; i < a_dims.size(); ++i) right.at(b.dim(b_dims.at(i))) = left.at(a.dim(a_dims[i]));
  support_only(is_float(a.dtype()) && a.dtype() == b.dtype());
  return sum_of_products({term_of(a, left), term_of(b, right)},
                         filtered(left, right, false) + filtered(right, left, false));
}

Results tensordot(OpCall& call) {
  support_only(call.self().rank() > 0 && call.tensor("other").rank() > 0);
  return contracted(call.self(), call.tensor("other"), call.integers("dims_self"), call.integers("dims_other"));
}

Results inner_product(OpCall& call) {
  const Dims last = call.self().rank() > 0 && call.tensor("other").rank() > 0 ? Dims{-1} : Dims{};
  return contracted(call.self(), call.tensor("other"), last, last);
}

}  // namespace

OpTable einsum_ops() {
  return {{"einsum", einsum}, {"tensordot", tensordot}, {"inner", inner_product}, {"vdot", inner_product}};
}

}  // namespace kiln::decompose
