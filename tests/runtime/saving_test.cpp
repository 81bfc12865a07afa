#include <torch/library.h>
#include <unistd.h>

#include <cstdlib>

#include "serialize/file.h"
#include "tests/runtime/support.h"

namespace kiln::testing {
namespace {

class Shipping : public WrapperTest {
 protected:
  Shipping() {
    net(torch::randn({32, 6}));
    fast->eval();
    fast(torch::randn({4, 6}));
  }

  Normalised net;
  Compiled fast = compile(net);
  Tensor x = torch::randn({4, 6});
  std::stringstream bytes;
};

/// The model as Python would have saved it, with a copy of its trace for each edit of the arguments.
Compiled with_arguments(const Compiled& model, const std::vector<std::function<void(ir::Tree&)>>& edits) {
  std::stringstream bytes;
  save(model, bytes);
  serialize::State state = serialize::load(bytes);
  const ir::GuardedTrace plain = *state.traces.at(0);
  state.traces.clear();
  for (const auto& edit : edits) {
    auto edited = std::make_shared<ir::GuardedTrace>(plain);
    edit(edited->signature.arguments);
    state.traces.push_back(edited);
  }
  std::stringstream edited_bytes;
  serialize::save(state, edited_bytes);
  return load(edited_bytes);
}

TEST_F(Shipping, LoadingCompilesNothingAndTheFirstCallTracesNoOriginal) {
  Compiled bare = without_original(fast);
  EXPECT_EQ(explain(bare).compilations, 0);
  EXPECT_EQ(original(bare), nullptr);
  EXPECT_FALSE(bare->is_training());
  EXPECT_EQ(bare->named_parameters().keys(), net->named_parameters().keys());
  bare(torch::randn({4, 6}));
  EXPECT_TRUE(agree(bare(x), net(x)));
  EXPECT_TRUE(ran_compiled(bare, 2));
  EXPECT_EQ(explain(bare).compilations, 1);
  EXPECT_EQ(explain(bare).traces, 0);
  EXPECT_TRUE(warnings.empty());
}

TEST_F(Shipping, AnotherProcessRunsTheFile) {
  // This style starts the executable anew, which then runs this test up to the statement, seeded as the parent was.
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const bool is_parent = GTEST_FLAG_GET(internal_run_death_test).empty();
  const std::string path = ::testing::TempDir() + "kiln_" + std::to_string(is_parent ? getpid() : getppid()) + ".pt";
  if (is_parent) save(fast, path);
  const auto runs = [&] {
    Compiled bare = load(path, {.map = true});
    return agree(bare(x), net(x)) && ran_compiled(bare, 1);
  };
  EXPECT_EXIT(std::_Exit(runs() ? 0 : 1), ::testing::ExitedWithCode(0), "");
  std::filesystem::remove(path);
}

TEST_F(Shipping, AWrongInputShowsTheStoredSignaturesBesideTheGivenOne) {
  Compiled bare = without_original(fast);
  const std::string message = message_of<InputMismatch>([&] { bare(torch::randn({5, 6}, torch::kDouble)); });
  EXPECT_TRUE(mentions(message, "given:  (float64[5, 6]) in eval mode"));
  EXPECT_TRUE(mentions(message, "stored: (float32[4, 6]) in eval mode"));
  EXPECT_THROW(bare->run({x, x}), InputMismatch);
  EXPECT_THROW(bare(Tensor()), InputMismatch);
  bare->train();
  EXPECT_TRUE(mentions(message_of<InputMismatch>([&] { bare(x); }), "given:  (float32[4, 6]) in training mode"));
  bare->eval();
  bare->to(torch::kDouble);
  EXPECT_TRUE(mentions(message_of<InputMismatch>([&] { bare(x); }), "weights of another dtype"));
}

TEST_F(Shipping, OtherStridesAreCopiedUnlessTheModelWouldNotice) {
  Compiled bare = without_original(fast);
  const Tensor transposed = torch::randn({6, 4}).t();
  EXPECT_TRUE(agree(bare(transposed), net(transposed)));
  EXPECT_TRUE(ran_compiled(bare, 1));

  Compiled writing = compile(Unary([](const Tensor& input) { return input.mul_(2) + 1; }));
  writing(x);
  EXPECT_TRUE(mentions(message_of<InputMismatch>([&] { without_original(writing)(transposed); }), "strides must"));
}

TEST_F(Shipping, LoadingWithTheOriginalRestoresWeightsAndModesAndTracesAnyInput) {
  net->dropout->train();
  save(fast, bytes);
  const Normalised fresh;
  Compiled full = load(bytes, fresh);
  EXPECT_EQ(original(full), fresh.ptr());
  EXPECT_TRUE(fresh->dropout->is_training());
  EXPECT_FALSE(fresh->norm->is_training());
  full->eval();
  net->eval();
  const Tensor larger = torch::randn({9, 6});
  EXPECT_TRUE(agree(full(larger), net(larger)));
  EXPECT_TRUE(ran_compiled(full, 1));
  EXPECT_TRUE(agree(without_original(full)(x), net(x)));
}

TEST_F(Shipping, AnOriginalThatDoesNotFitIsNamedAndLeftAlone) {
  save(fast, bytes);
  const Mlp other;
  const Tensor before = other->head->bias.clone();
  const std::string message = message_of<Error>([&] { load(bytes, other); });
  EXPECT_TRUE(mentions(message, "only in the file: norm.weight"));
  EXPECT_TRUE(mentions(message, "hidden.weight has sizes [8, 6] in the file and [17, 6]"));
  EXPECT_TRUE(torch::equal(other->head->bias, before));
}

TEST_F(Shipping, TorchSaveWorksInEveryDirection) {
  torch::save(fast, bytes);
  const auto from_archive = [&](auto model) {
    std::stringstream copy(bytes.str());
    torch::load(model, copy);
    return in_eval_mode(model)(x);
  };
  EXPECT_TRUE(agree(from_archive(compile(Normalised())), net(x)));
  EXPECT_TRUE(agree(from_archive(Normalised()), net(x)));
  EXPECT_TRUE(agree(from_archive(Compiled()), net(x)));
  EXPECT_TRUE(agree(load(bytes)(x), net(x)));

  Compiled bare = without_original(fast);
  const Tensor weight = bare->parameters()[0];
  weight.zero_();
  EXPECT_TRUE(agree(from_archive(bare), net(x)));
  EXPECT_TRUE(bare->parameters()[0].is_same(weight));

  bytes = {};
  torch::save(net, bytes);
  EXPECT_TRUE(agree(from_archive(compile(Normalised())), net(x)));
  EXPECT_THROW(from_archive(Compiled()), FormatError);
}

TEST_F(Shipping, SavingWhatWasLoadedGivesTheSameBytes) {
  save(fast, bytes);
  Compiled bare = load(bytes);
  bare(x);
  std::stringstream again;
  save(bare, again);
  EXPECT_TRUE(again.str() == bytes.str());
}

TEST_F(Shipping, StaleTracesAreDroppedAndTheirLackIsPointedOut) {
  fast->to(torch::kDouble);
  EXPECT_TRUE(without_original(fast)->signatures().empty());
  ASSERT_EQ(warnings.size(), 1);
  EXPECT_TRUE(mentions(warnings[0], "no inference trace"));
}

TEST_F(Shipping, WarmUpCompilesEveryStoredSignature) {
  fast(torch::randn({7, 6}));
  save(fast, bytes);
  Compiled bare = load(bytes, {.options = Options{.threads = 1}});
  ASSERT_EQ(bare->signatures().size(), 2);
  EXPECT_EQ(bare->signatures()[1].inputs.at(0).sizes, (std::vector<std::int64_t>{7, 6}));
  bare->warm_up();
  EXPECT_EQ(explain(bare).compilations, 2);
  EXPECT_TRUE(agree(bare(x), net(x)));
  EXPECT_EQ(explain(bare).compilations, 2);
}

TEST_F(Shipping, AnOpOffTheAllowlistWarnsAndLoadsOnlyOnceAllowed) {
  torch::Library library(torch::Library::DEF, "kiln_shipping", std::nullopt, __FILE__, __LINE__);
  library.def("triple(Tensor x) -> Tensor", [](const Tensor& input) { return input * 3; });
  const auto triple =
      c10::Dispatcher::singleton().findSchemaOrThrow("kiln_shipping::triple", "").typed<Tensor(const Tensor&)>();
  Compiled custom = compile(Unary([&](const Tensor& input) { return triple.call(input) + 1; }));
  custom(torch::randn({4, 6}));
  EXPECT_TRUE(mentions(message_of<FormatError>([&] { without_original(custom); }), "kiln_shipping::triple"));
  EXPECT_TRUE(mentions(warnings.back(), "allow_op"));
  allow_op("kiln_shipping::triple");
  EXPECT_TRUE(agree(without_original(custom)(x), x * 3 + 1));
}

TEST_F(Shipping, AModelFromPythonTakesItsTensorsByNameOrInOrder) {
  Compiled subtract = compile(Binary([](const Tensor& a, const Tensor& b) { return a - b; }));
  subtract->run({x, x + 1});
  const auto named_with = [](std::int64_t scale) {
    return [=](ir::Tree& arguments) {
      arguments.keys = {{std::string("values")}, {std::string("baseline")}, {std::string("scale")}};
      arguments.children.push_back({ir::Tree::Kind::Constant, {scale}});
    };
  };
  Compiled bare = with_arguments(subtract, {named_with(2)});
  const Tensor y = torch::randn({4, 6});
  EXPECT_TRUE(agree(bare->run({{"baseline", y}, {"values", x}})[0], x - y));
  EXPECT_TRUE(agree(bare->run({x, y})[0], x - y));
  EXPECT_TRUE(ran_compiled(bare, 2));
  EXPECT_EQ(bare->signatures().at(0).inputs.at(1).name, "baseline");
  EXPECT_TRUE(mentions(message_of<InputMismatch>([&] { bare->run({{"value", x}}); }), "stored: (values, baseline)"));

  Compiled ambiguous = with_arguments(subtract, {named_with(2), named_with(3)});
  EXPECT_TRUE(mentions(message_of<InputMismatch>([&] { ambiguous->run({x, y}); }), "scale=3"));
}

}  // namespace
}  // namespace kiln::testing
