// Methods, sessions and generation, from files that Python saved.

#include <thread>

#include "tests/runtime/support.h"

namespace kiln::testing {
namespace {

using Ids = std::vector<std::int64_t>;
using SavedMethods = WrapperTest;
using Generation = WrapperTest;

Compiled kept_model(const std::string& name) {
  return kiln::load(KILN_KEPT_FILES "/format2/" + name + "_kiln_save.pt");
}

std::string error_of(const std::function<void()>& work) {
  try {
    work();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

/// What the saved module computes, whose state is None at first.
Tensor streamed(const Compiled& model, const Tensor& xs) {
  const auto weights = model->named_parameters();
  Tensor state = torch::zeros({1, 4});
  for (const Tensor& x : xs.unbind())
    state = torch::tanh(torch::linear(x, weights["cell.weight"], weights["cell.bias"]) + state);
  return torch::linear(state, weights["head.weight"], weights["head.bias"]);
}

Tensor stream_through(Compiled& model, const Tensor& xs) {
  Tensor code;
  for (const Tensor& x : xs.unbind()) code = model->call("step", {{"x", x}}).at("0");
  return model->call("decode", {{"code", code}}).at("y");
}

TEST_F(SavedMethods, AreCalledByNameAndShareTheirState) {
  Compiled model = kept_model("stream");
  for (const std::int64_t steps : {5, 3}) {
    const Tensor xs = torch::randn({steps, 1, 3});
    EXPECT_TRUE(stream_through(model, xs).allclose(streamed(model, xs), 1e-4, 1e-5));
    EXPECT_TRUE(model->call("reset", {}).empty());
  }
  EXPECT_GT(explain(model).compiled_calls, 4);
  EXPECT_EQ(explain(model).fallback_calls, 0);
  EXPECT_TRUE(error_of([&] {
                model->call("encode", {});
              }).ends_with("forward, decode, reset, step. Python's kiln.compile takes others as methods=."));
}

TEST_F(SavedMethods, KeepTheirStateThroughASaveInMidStream) {
  Compiled model = kept_model("stream");
  const Tensor xs = torch::randn({6, 1, 3});
  stream_through(model, xs.slice(0, 0, 3));
  std::stringstream file;
  kiln::save(model, file);
  Compiled loaded = kiln::load(file);
  EXPECT_TRUE(stream_through(loaded, xs.slice(0, 3)).allclose(streamed(model, xs), 1e-4, 1e-5));
}

TEST_F(SavedMethods, SessionsInThreadsShareWeightsAndPlansButNotState) {
  Compiled model = kept_model("stream");
  model->warm_up();
  const Tensor xs = torch::randn({4, 50, 1, 3});
  Tensors results(4);
  std::vector<Compiled> sessions;
  sessions.reserve(4);
  for (int i = 0; i < 4; ++i) sessions.push_back(model->session());
  {
    std::vector<std::jthread> threads;
    threads.reserve(4);
    for (int i = 0; i < 4; ++i) {
      threads.emplace_back([&, i] {
        const torch::NoGradGuard no_grad;
        results[i] = stream_through(sessions[i], xs[i]);
      });
    }
  }
  std::int64_t compilations = 0;
  for (int i = 0; i < 4; ++i) {
    EXPECT_TRUE(results[i].allclose(streamed(model, xs[i]), 1e-4, 1e-5));
    EXPECT_TRUE(sessions[i]->parameters().front().is_same(model->parameters().front()));
    EXPECT_GT(explain(sessions[i]).compiled_calls, 40);
    compilations += explain(sessions[i]).compilations;
  }
  EXPECT_LE(compilations, 1);
}

TEST_F(SavedMethods, ASessionOfAModuleHasItsOwnBuffers) {
  struct Sum : torch::nn::Module {
    Tensor forward(const Tensor& x) const { return total.add_(x) * 2; }
    Tensor total = register_buffer("total", torch::zeros({3}));
  };
  const auto module = std::make_shared<Sum>();
  module->eval();
  Compiled fast = kiln::compile(module);
  fast(torch::ones({3}));
  Compiled session = fast->session();
  session(torch::ones({3}));
  EXPECT_TRUE(session(torch::full({3}, 5.0)).equal(torch::full({3}, 14.0)));
  EXPECT_TRUE(module->total.equal(torch::ones({3})));
  EXPECT_GT(explain(session).compiled_calls, 0);
}

// The expected ids are those of transformers, as in the .npz files.
TEST_F(Generation, GivesTheTokensOfTransformers) {
  const Ids prompt{5, 17, 80, 33, 4, 61, 9};
  for (const auto& [name, expected] :
       {std::pair<std::string, Ids>{"decoder", {78, 40, 24, 36, 18, 81, 72, 65, 24, 81, 65, 64}},
        {"encoder_decoder", {96, 67, 63, 36, 36, 36, 9, 67, 27, 28, 7, 62}}}) {
    const Compiled model = kept_model(name);
    Ids streamed_ids;
    const auto keep = [&](std::int64_t token) {
      streamed_ids.push_back(token);
      return true;
    };
    EXPECT_EQ(Generator(model).generate(prompt, {.max_new_tokens = 12}, keep), expected);
    EXPECT_EQ(streamed_ids, expected);
    EXPECT_GT(explain(model).compiled_calls, 10);
    EXPECT_EQ(explain(model).fallback_calls, 0);
  }
}

TEST_F(Generation, ALaterTurnContinuesAsIfAllHadBeenOnePrompt) {
  const Compiled model = kept_model("decoder");
  Generator chat(model);
  int left = 3;
  EXPECT_EQ(chat.generate({5, 6, 7}, {}, [&](std::int64_t) { return --left > 0; }).size(), 3);
  for (const std::size_t length : {1, 20, 45}) {
    Ids whole = chat.tokens();
    whole.insert(whole.end(), length, 11);
    EXPECT_EQ(chat.generate(Ids(length, 11), {.max_new_tokens = 8}),
              Generator(model).generate(whole, {.max_new_tokens = 8}));
  }
}

TEST_F(Generation, StopsWithAStopTokenAndWhenTheContextIsFull) {
  Generator chat(kept_model("decoder"));
  const Ids whole = chat.generate({5, 6, 7}, {.stop_tokens = Ids()});
  EXPECT_EQ(std::ssize(chat.tokens()), chat.context_length() + 1);
  EXPECT_NE(error_of([&] { chat.generate({5}); }).find("follows 201 of earlier turns"), std::string::npos);
  chat.reset();
  const auto stop = std::ranges::find(whole, whole[4]);
  EXPECT_EQ(chat.generate({5, 6, 7}, {.stop_tokens = Ids{*stop}}), Ids(whole.begin(), stop + 1));
}

TEST_F(Generation, AnErrorNamesItsCauseAndLeavesTheConversationAsItWas) {
  const Compiled model = kept_model("decoder");
  Generator chat(model);
  chat.generate({5, 6, 7}, {.max_new_tokens = 3});
  Ids before = chat.tokens();
  const auto expect_error = [&](const Ids& prompt, const GenerationOptions& options, const std::string& cause) {
    const std::string message = error_of([&] { chat.generate(prompt, options); });
    EXPECT_NE(message.find(cause), std::string::npos) << message;
  };
  expect_error({}, {}, "it is empty");
  expect_error({5, 97}, {}, "the id 97 at position 1");
  expect_error(Ids(500, 5), {}, "too long");
  expect_error({5}, {.top_p = 1.5}, "top_p must be from 0 to 1");
  EXPECT_EQ(error_of([&] { chat.generate(Ids(70, 9), {}, [](std::int64_t) -> bool { throw Error("mine"); }); }),
            "mine");
  EXPECT_EQ(chat.tokens(), before);
  before.push_back(8);
  EXPECT_EQ(chat.generate({8}, {.max_new_tokens = 6}), Generator(model).generate(before, {.max_new_tokens = 6}));
  EXPECT_NE(error_of([] { Generator{kept_model("stream")}; }).find("not saved for generation"), std::string::npos);
}

TEST_F(Generation, FourThreadsGiveWhatTheyGiveAlone) {
  const auto reply = [](const Compiled& model, std::size_t i) {
    const GenerationOptions options{.max_new_tokens = 80, .do_sample = i % 2 == 1, .top_p = 0.9, .seed = i};
    return Generator(model).generate(Ids(3 + 9 * i, 10 + static_cast<std::int64_t>(i)), options);
  };
  const Compiled shared = kept_model("decoder");
  std::vector<Ids> replies(4);
  {
    std::vector<std::jthread> threads;
    threads.reserve(replies.size());
    for (std::size_t i = 0; i < replies.size(); ++i) threads.emplace_back([&, i] { replies[i] = reply(shared, i); });
  }
  for (std::size_t i = 0; i < replies.size(); ++i) EXPECT_EQ(replies[i], reply(kept_model("decoder"), i));
  EXPECT_EQ(explain(shared).fallback_calls, 0);
}

}  // namespace
}  // namespace kiln::testing
