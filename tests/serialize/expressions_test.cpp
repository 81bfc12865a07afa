#include <bit>

#include "compiler/ir/identical.h"
#include "compiler/ir/open_sizes.h"
#include "tests/serialize/samples.h"

namespace kiln::serialize {
namespace {

using ir::Expression;
using enum Expression::Kind;

const Expression kRows{Symbol, 0};

Expression constant(std::int64_t number) { return {Constant, number}; }
Expression real(double number) { return {Real, std::bit_cast<std::int64_t>(number)}; }
Expression of(Expression::Kind kind, std::vector<Expression> operands) { return {kind, 0, std::move(operands)}; }

/// The sample with a dynamic batch, which must be even, and its result divided by the root of that.
ir::GuardedTrace trace_with_symbols() {
  ir::GuardedTrace guarded = sample_trace();
  ir::Trace& trace = guarded.trace;
  trace.nodes[1] = {"aten::div.Tensor", {{"self", value(3)}, {"other", {of(Power, {kRows, real(0.5)})}}}, {value(4)}};
  trace.symbols = {{"rows", 1, 64, 2}};
  trace.sizes = {
      {kRows, constant(3)}, {constant(4), constant(3)}, {constant(4)}, {kRows, constant(4)}, {kRows, constant(4)}};
  trace.conditions = {of(Equal, {of(Modulo, {kRows, constant(2)}), constant(0)})};
  return guarded;
}

State load_with(const std::string& from, const std::string& to) {
  Contents contents = to_contents(sample_state(trace_with_symbols()));
  contents.program.replace(contents.program.find(from), from.size(), to);
  return from_contents(contents);
}

TEST(Expressions, EveryKindIsSavedSpeltAndEvaluated) {
  const Expression half = of(Divide, {of(Subtract, {constant(0), kRows}), constant(2)});
  const std::vector<std::tuple<Expression, std::string, std::int64_t>> cases = {
      {of(Multiply, {of(Add, {kRows, constant(1)}), constant(3)}), "(rows + 1)*3", 24},
      {of(Subtract, {constant(1), of(Subtract, {kRows, constant(2)})}), "1 - (rows - 2)", -4},
      {of(FloorDivide, {constant(-8), kRows}), "-8//rows", -2},
      {of(Modulo, {constant(-8), kRows}), "-8%rows", 6},
      {of(Min, {kRows, of(Max, {constant(3), constant(5)})}), "min(rows, max(3, 5))", 5},
      {of(NotEqual, {kRows, constant(7)}), "rows != 7", 0},
      {of(Less, {kRows, real(7.5)}), "rows < 7.5", 1},
      {of(LessOrEqual, {kRows, constant(6)}), "rows <= 6", 0},
      {of(Floor, {half}), "floor((0 - rows)/2)", -4},
      {of(Truncate, {half}), "int((0 - rows)/2)", -3},
      {of(Floor, {of(Power, {kRows, real(1.5)})}), "floor(pow(rows, 1.5))", 18},
  };
  ir::GuardedTrace guarded = trace_with_symbols();
  for (const auto& [expression, text, result] : cases) {
    EXPECT_EQ(ir::spell(expression, guarded.trace.symbols), text);
    EXPECT_EQ(ir::evaluate(expression, ir::Shape{7}), result) << text;
    guarded.trace.conditions.push_back(expression);
  }
  expect_same_state(load_bytes(bytes_of(sample_state(guarded))), sample_state(guarded));
}

TEST(Expressions, OverflowAndDivisionByZeroGiveNothing) {
  for (const Expression& expression :
       {of(Multiply, {kRows, constant(INT64_MAX)}), of(Modulo, {kRows, constant(0)}),
        of(Floor, {of(Divide, {kRows, constant(0)})}), of(Truncate, {of(Power, {kRows, constant(99)})})}) {
    EXPECT_EQ(ir::evaluate(expression, ir::Shape{7}), std::nullopt);
  }
}

TEST(Expressions, MalformedOnesAreRefusedWithTheirCause) {
  const std::string condition = R"({"modulo":[{"symbol":0},2]})";
  const std::string symbol = R"({"example":2,"highest":64,"lowest":1,"name":"rows"})";
  const std::string input = R"("sizes":[[{"symbol":0},3])";
  const std::vector<std::array<std::string, 3>> edits = {
      {condition, R"({"symbol":1})", "a symbol that its trace lacks"},
      {condition, R"({"symbol":-1})", "a symbol that its trace lacks"},
      {condition, R"({"add":[1]})", "wrong number of operands"},
      {condition, R"({"floor":[1,2]})", "wrong number of operands"},
      {condition, R"({"cosine":[1]})", "upgrade"},
      {condition, repeated(R"({"floor":[)", 100) + "1" + repeated("]}", 100), "levels of nesting"},
      {R"("lowest":1)", R"("lowest":-1)", "range"},
      {R"("highest":64)", R"("highest":1)", "range"},
      {R"("highest":64)", R"("highest":4000000000)", "range"},
      {R"("example":2)", R"("example":4)", "not those of its symbols' examples"},
      {symbol, symbol + "," + symbol, "no input's size gives"},
      {symbol, repeated(symbol + ",", 64) + symbol, "symbols in a trace"},
      {symbol, "", "only a constant"},
      {input, R"("sizes":[[{"multiply":[{"symbol":0},0]},3])", "no input's size gives"},
      {input, R"("sizes":[[{"symbol":0},{"float":"3"}])", "not an integer"},
      {input + ",", R"("sizes":[)", "lacks some values' sizes"},
      {R"("results":[{"value":4}])", R"("results":[{"value":4},{"symbol":0}])", "only a constant"},
      {R"("keys":["x"])", R"("keys":[{"symbol":0}])", "only a constant"},
  };
  for (const auto& [from, to, message] : edits) EXPECT_TRUE(fails_saying(message, [&] { load_with(from, to); })) << to;
}

TEST(Expressions, ConfirmedSizesAndARangeFromZeroAreSavedInFormat2) {
  EXPECT_EQ(format_of(sample_state(trace_with_symbols())), 1);
  ir::GuardedTrace from_zero = trace_with_symbols();
  from_zero.trace.symbols[0].lowest = 0;
  ir::GuardedTrace confirmed = trace_with_symbols();
  confirmed.trace.symbols[0].highest = ir::Symbol::kNoLimit;
  for (std::int64_t rows = 1; rows <= 65'536; ++rows) confirmed.trace.confirmed.push_back({2 * rows});
  for (const ir::GuardedTrace& guarded : {from_zero, confirmed}) {
    EXPECT_EQ(format_of(sample_state(guarded)), 2);
    EXPECT_TRUE(*load_bytes(bytes_of(sample_state(guarded))).traces.at(0) == guarded);
  }
  ir::GuardedTrace fewer = confirmed;
  fewer.trace.confirmed.pop_back();
  EXPECT_FALSE(ir::identical(fewer, confirmed));
}

TEST(Expressions, MalformedConfirmedSizesAreRefusedWithTheirCause) {
  const std::vector<std::array<std::string, 2>> lists = {
      {"[]", "should list some sizes"},
      {"[2]", "should be a list"},
      {"[[2.5]]", "should be an integer"},
      {"[[]]", "one value within its range"},
      {"[[2,2]]", "one value within its range"},
      {"[[0]]", "one value within its range"},
      {"[[65]]", "one value within its range"},
      {"[[4],[2]]", "ascending order"},
      {"[[2],[2]]", "ascending order"},
      {"[" + repeated("[2],", 262'144) + "[2]]", "confirmed sizes in a trace"},
  };
  for (const auto& [list, message] : lists) {
    const std::string edited = R"("confirmed":)" + list + R"(,"conditions")";
    EXPECT_TRUE(fails_saying(message, [&] { load_with(R"("conditions")", edited); })) << message;
  }
  ir::GuardedTrace plain = sample_trace();
  plain.trace.confirmed = {{}};
  EXPECT_TRUE(fails_saying("without symbols", [&] { to_contents(sample_state(plain)); }));
}

}  // namespace
}  // namespace kiln::serialize
