#include <ATen/core/dispatch/Dispatcher.h>

#include "serialize/allowlist.h"
#include "serialize/support/limits.h"
#include "tests/serialize/samples.h"

namespace kiln::serialize {
namespace {

State load_edited(const std::string& from, const std::string& to) {
  Contents contents = to_contents(sample_state());
  contents.program.replace(contents.program.find(from), from.size(), to);
  return from_contents(contents);
}

State state_calling(const std::string& op) {
  ir::GuardedTrace trace = sample_trace();
  trace.trace.nodes[1].op = op;
  return sample_state(trace);
}

TEST(Program, MalformedStructureIsRefusedWithItsCause) {
  const std::vector<std::array<std::string, 3>> edits = {
      {R"("traces":[)", R"("traces":)", "not JSON"},
      {R"("name":"Net")", R"("name":3)", "program.name should be a string"},
      {R"("op":"aten::relu",)", "", "program.traces[0].nodes[1] should be an object with the key 'op'"},
      {R"(["self",{"value":3}])", R"(["self"])", "list of two"},
      {R"(["self",{"value":3}])", R"(["self",{"value":4}])", "used before it is defined"},
      {R"(["self",{"value":3}])", R"(["self",{"value":-1}])", "out of range"},
      {R"(["self",{"value":3}])", R"(["self",{"value":4294967299}])", "out of range"},
      {R"(["self",{"value":3}])", R"(["self",9223372036854775808])", "out of range"},
      {R"("Net")", "\"\xFF\"", "not JSON"},
      {R"("Net")", R"("\ud83d")", "not JSON"},
      {R"(["self",{"value":3}])", R"(["self",1],["self",2])", "one argument twice"},
      {R"(["self",{"value":3}])", R"(["self",0.5])", "should be an integer"},
      {R"(["self",{"value":3}])", R"(["self",{"float":"1x"}])", "should spell a float"},
      {R"("results":[{"value":4}])", R"("results":[{"value":3}])", "defined twice"},
      {R"("tensor":1)", R"("tensor":5)", "the table lacks"},
      {R"("outputs":[4])", R"("outputs":[4,4])", "outputs do not match"},
      {R"("inputs":[0])", R"("inputs":[0,0])", "inputs do not match"},
      {R"("keys":["x"])", R"("keys":[])", "keys do not match"},
      {R"("keys":["x"])", R"("keys":[{"value":0}])", "a constant holds a tensor"},
      {R"("sizes":[2,3])", R"("sizes":[-2,3])", "out of range"},
      {R"("overlaps":[])", R"("overlaps":[{"input":1,"earlier_input":0,"byte_distance":0}])", "an overlap"},
      {R"("value_count":5)", R"("value_count":2000000000)", "limit"},
      {R"("threads":3)", R"("threads":-3)", "negative"},
      {R"("name":"fc.bias")", R"("name":"fc.weight")", "two tensors named 'fc.weight'"},
      {R"("name":"fc.bias")", R"("name":"\u001b[2J")", R"(lacks the tensor '\x1b[2J')"},
      {R"("steps","requires_grad":false)", R"("steps","requires_grad":true)", "holds no floats"},
      {R"("Net")", std::string(100'000, '['), "levels of nesting"},
      {R"("Net")", "[" + repeated("0,", limits::kProgramValues), "JSON values"},
      {R"(["self",{"value":3}])", repeated(R"(["a",0],)", limits::kArguments) + R"(["b",0])", "arguments of one op"},
  };
  for (const auto& [from, to, message] : edits) EXPECT_TRUE(fails_saying(message, [&] { load_edited(from, to); }));
}

TEST(Program, WhatALaterVersionMayAddSaysToUpgrade) {
  const std::vector<std::array<std::string, 2>> edits = {
      {R"("sizes":[2,3])", R"("sizes":[{"symbol":0},3])"},
      {R"("dtype":"float32")", R"("dtype":"float2")"},
      {R"("kind":"call")", R"("kind":"set")"},
  };
  for (const auto& [from, to] : edits) EXPECT_TRUE(fails_saying("upgrade", [&] { load_edited(from, to); }));
}

TEST(Program, UnknownKeysAreIgnored) {
  expect_same_state(load_edited(R"("name":"Net")", R"("licence":["x"],"name":"Net")"), sample_state());
}

TEST(Program, NamesCannotAskForModulesWithoutEnd) {
  const std::string deepest = repeated(".a", limits::kModuleDepth);
  const at::Tensor tensor = torch::ones({1});
  NamedTensors tensors = {{deepest, tensor}};
  expect_same_state(load_bytes(bytes_of(state_of(tensors))), state_of(tensors));
  EXPECT_TRUE(fails_saying("dots", [&] { load_edited("fc.bias", deepest + ".a"); }));
  while (tensors.size() * limits::kModuleDepth <= limits::kModules) {
    tensors.emplace_back(std::to_string(tensors.size()) + deepest, tensor);
  }
  EXPECT_TRUE(fails_saying("modules", [&] { to_contents(state_of(tensors)); }));
}

TEST(Program, ASaveRefusesWhatALoadWould) {
  ir::GuardedTrace trace = sample_trace();
  for (int level = 0; level < 100; ++level) trace.results = {.kind = ir::Tree::Kind::List, .children = {trace.results}};
  EXPECT_TRUE(fails_saying<Error>("levels of nesting", [&] { bytes_of(sample_state(trace)); }));
  EXPECT_TRUE(fails_saying<Error>("not UTF-8", [] { bytes_of(state_of({{"\xFF", torch::ones({1})}})); }));
}

TEST(Allowlist, LeavesOutOpsThatTouchFilesPrintOrSkipChecks) {
  for (const char* op : {"aten::from_file", "aten::from_file.out", "aten::_print", "aten::set_.source_Tensor",
                         "aten::set_data", "aten::resize_", "aten::_reshape_alias", "aten::_unsafe_index.Tensor",
                         "aten::max_pool2d_with_indices_backward", "aten::", "relu", "other::relu", "aten::relu__"}) {
    EXPECT_TRUE(fails_saying("not on kiln's allowlist", [&] { load_bytes(bytes_of(state_calling(op))); })) << op;
  }
}

TEST(Allowlist, CoversOverloadsAndInPlaceForms) {
  for (const char* op : {"aten::add.Tensor", "aten::add_.Scalar", "aten::__and__.Tensor", "aten::conv2d",
                         "aten::lstm.input", "aten::scaled_dot_product_attention", "aten::is_nonzero"}) {
    EXPECT_TRUE(is_allowed_op(op)) << op;
  }
}

TEST(Allowlist, HoldsNoOpThatTakesAPathOrAStorage) {
  auto& dispatcher = c10::Dispatcher::singleton();
  int allowed = 0;
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    if (!op || !is_allowed_op(name.name)) continue;
    ++allowed;
    for (const c10::Argument& argument : op->schema().arguments()) {
      EXPECT_NE(argument.type()->kind(), c10::TypeKind::StorageType) << name;
      EXPECT_NE(argument.name(), "filename") << name;
    }
  }
  EXPECT_GT(allowed, 1000);
}

TEST(Allowlist, ALoadCanDropOrAcceptAnUnlistedOp) {
  State state = state_calling("unlisted::op");
  state.traces.push_back(sample_state().traces[0]);
  EXPECT_EQ(load_bytes(bytes_of(state), {.unlisted_ops = UnlistedOps::Accept}).traces.size(), 2U);
  expect_same_state(load_bytes(bytes_of(state), {.unlisted_ops = UnlistedOps::Drop}), sample_state());
}

TEST(Allowlist, AProgramCanExtendItAndASaveStillReportsTheOp) {
  allow_op("added::all");
  allow_op("added::one.out");
  EXPECT_TRUE(is_allowed_op("added::one.out"));
  EXPECT_FALSE(is_allowed_op("added::one"));
  const State state = state_calling("added::all.Tensor");
  expect_same_state(load_bytes(bytes_of(state)), state);
  EXPECT_EQ(ops_off_default_allowlist(state), std::vector<std::string>{"added::all.Tensor"});
}

}  // namespace
}  // namespace kiln::serialize
