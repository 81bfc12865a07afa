#include <bit>
#include <limits>

#include "serialize/archive.h"
#include "tests/serialize/samples.h"
#include "tests/support/scratch_folder.h"

namespace kiln::serialize {
namespace {

using testing::ScratchFolder;

State reloaded(const State& state) { return load_bytes(bytes_of(state)); }

ir::Argument reloaded(const ir::Argument& argument) {
  ir::GuardedTrace trace = sample_trace();
  trace.trace.nodes[1].arguments.push_back({"extra", argument});
  return reloaded(sample_state(trace)).traces[0]->trace.nodes[1].arguments.back().value;
}

std::string every_byte() {
  std::string bytes;
  for (int byte = 0; byte < 256; ++byte) bytes += static_cast<char>(byte);
  return bytes;
}

TEST(RoundTrip, KeepsTracesWeightsModesAndOptions) {
  const State loaded = reloaded(sample_state());
  expect_same_state(loaded, sample_state());
  EXPECT_TRUE(loaded.options.frozen_weights);
  EXPECT_FALSE(loaded.options.strict);
  EXPECT_EQ(loaded.options.threads, 3);
  EXPECT_EQ(loaded.options.max_plans, 7);
  EXPECT_EQ(loaded.written_by.torch, TORCH_VERSION);
  EXPECT_FALSE(loaded.original);
}

TEST(RoundTrip, KeepsEveryKindOfArgument) {
  using Limits = std::numeric_limits<std::int64_t>;
  const ir::Argument::List arguments = {{},
                                        {true},
                                        {std::int64_t{1}},
                                        {1.0},
                                        {Limits::min()},
                                        {Limits::max()},
                                        {std::complex<double>(1.5, -2)},
                                        {"größe \"[\\"},
                                        {every_byte()},
                                        {ir::Argument::List{}},
                                        {ir::Argument::List{{"a"}, {"b"}}},
                                        {ir::Argument::List{{}, value(0)}}};
  for (const ir::Argument& argument : arguments) EXPECT_TRUE(reloaded(argument) == argument);
  EXPECT_TRUE(reloaded(ir::Argument{arguments}) == ir::Argument{arguments});
}

TEST(RoundTrip, KeepsFloatsBitForBit) {
  using Limits = std::numeric_limits<double>;
  for (const double number : {0.0, -0.0, 0.1, 1e-5, Limits::infinity(), -Limits::infinity(), Limits::quiet_NaN(),
                              -Limits::quiet_NaN(), Limits::denorm_min(), Limits::lowest()}) {
    const double loaded = std::get<double>(reloaded(ir::Argument{number}).value);
    EXPECT_EQ(std::bit_cast<std::uint64_t>(loaded), std::bit_cast<std::uint64_t>(number)) << number;
  }
}

TEST(RoundTrip, KeepsNestedStructureAndOverlaps) {
  using Kind = ir::Tree::Kind;
  ir::GuardedTrace trace = sample_trace();
  trace.signature.arguments.keys.emplace_back();
  trace.signature.arguments.children.push_back({.kind = Kind::Dict, .keys = {{std::int64_t{3}}}, .children = {{}}});
  trace.signature.inputs.push_back({ir::DType::BFloat16, {}, {}});
  trace.signature.overlaps = {{1, 0, -8}};
  trace.signature.default_dtype = ir::DType::Float64;
  trace.trace.inputs.push_back(0);
  trace.results = {.kind = Kind::Record,
                   .type = "shapes:Output",
                   .keys = {{"logits"}, {"dtype"}},
                   .children = {{.kind = Kind::List, .children = {{}}},
                                {.kind = Kind::Constant, .constant = {"float32"}, .type = "dtype"}}};
  expect_same_state(reloaded(sample_state(trace)), sample_state(trace));
}

TEST(RoundTrip, KeepsEveryDtype) {
  for (int number = 0; number < 64; ++number) {
    if (!ir::dtype_numbered(number)) continue;
    const auto dtype = static_cast<at::ScalarType>(number);
    const at::Tensor bytes = torch::arange(32, torch::kUInt8).remainder(2);
    const at::Tensor loaded = reloaded(state_of({{"t", bytes.view(dtype)}})).tensors[0].tensor;
    EXPECT_EQ(loaded.scalar_type(), dtype);
    EXPECT_TRUE(loaded.view(torch::kUInt8).equal(bytes)) << dtype;
  }
}

TEST(RoundTrip, KeepsEveryLayout) {
  const at::Tensor base = torch::randn({2, 3, 4, 5});
  const State state = state_of({{"scalar", torch::tensor(2.5)},
                                {"empty", torch::empty({0, 3})},
                                {"channels_last", base.contiguous(at::MemoryFormat::ChannelsLast)},
                                {"stepped", base.slice(3, 1, 5, 2)},
                                {"expanded", torch::randn({3, 1}).expand({3, 7})},
                                {"conjugate", torch::randn({3}, torch::kComplexFloat).conj()},
                                {"several_chunks", torch::randn({200'001})}});
  expect_same_state(reloaded(state), state);
}

TEST(RoundTrip, TiedWeightsStayOneTensorAndViewsShareTheirStorage) {
  const at::Tensor weight = torch::randn({100, 100});
  const std::string bytes =
      bytes_of(state_of({{"a", weight}, {"tied", weight}, {"row", weight[3]}, {"bits", weight.view(torch::kInt32)}}));
  EXPECT_LT(bytes.size(), weight.nbytes() + 2000);

  const State loaded = load_bytes(bytes);
  EXPECT_TRUE(loaded.tensors[0].tensor.is_same(loaded.tensors[1].tensor));
  loaded.tensors[0].tensor.zero_();
  EXPECT_FALSE(loaded.tensors[2].tensor.any().item<bool>());
  EXPECT_FALSE(loaded.tensors[3].tensor.any().item<bool>());
}

TEST(RoundTrip, CarriesAPythonOriginalUnopened) {
  State state = sample_state();
  state.original = {every_byte(), {state.tensors[0].tensor, torch::ones({2}).requires_grad_()}};
  const State loaded = reloaded(reloaded(state));
  ASSERT_TRUE(loaded.original);
  EXPECT_EQ(loaded.original->pickle, every_byte());
  EXPECT_TRUE(loaded.original->tensors.at(0).is_same(loaded.tensors[0].tensor));
  EXPECT_TRUE(loaded.original->tensors.at(1).requires_grad());
}

TEST(RoundTrip, EqualStatesGiveEqualBytesWhateverThePath) {
  const ScratchFolder folder;
  save(sample_state(), folder / "modèle n° 1.pt");
  EXPECT_EQ(testing::read_file(folder / "modèle n° 1.pt"), bytes_of(sample_state()));
  EXPECT_EQ(bytes_of(load(folder / "modèle n° 1.pt")), bytes_of(sample_state()));
}

TEST(RoundTrip, WeightsLoadedInInferenceModeAreOrdinaryTensors) {
  const std::string bytes = bytes_of(sample_state());
  const c10::InferenceMode inference;
  for (const TableEntry& entry : load_bytes(bytes).tensors) EXPECT_FALSE(entry.tensor.is_inference());
}

TEST(RoundTrip, StreamsNeedNotSeekOrStartAtZero) {
  struct Pipe : std::stringbuf {
    pos_type seekoff(off_type /*offset*/, std::ios::seekdir /*from*/, std::ios::openmode /*mode*/) override {
      return -1;
    }
  } pipe;
  const State large = state_of({{"t", torch::randn({50'000})}});
  std::iostream stream(&pipe);
  save(large, stream);
  expect_same_state(load(stream), large);

  std::istringstream after_header("header" + bytes_of(sample_state()));
  after_header.ignore(6);
  expect_same_state(load(after_header), sample_state());
}

TEST(RoundTrip, AMappedFileIsNotChangedByWritesAndOutlivesItsPath) {
  const ScratchFolder folder;
  const auto is_mapped = [&] {
    return testing::read_file("/proc/self/maps").find(folder.path().filename()) != std::string::npos;
  };
  save(sample_state(), folder / "net.pt");
  State mapped = load(folder / "net.pt", {Backing::File});
  EXPECT_TRUE(is_mapped());
  mapped.tensors[1].tensor.zero_();
  expect_same_state(load(folder / "net.pt"), sample_state());

  save(mapped, folder / "net.pt");
  expect_same_state(load(folder / "net.pt"), mapped);
  mapped = {};
  EXPECT_FALSE(is_mapped());
}

TEST(RoundTrip, ATorchScriptArchiveIsReadWithAndWithoutLibTorch) {
  State with_original = sample_state();
  with_original.original = {every_byte(), {with_original.tensors[0].tensor}};
  for (const State& state : {sample_state(), with_original, State{}}) {
    torch::serialize::OutputArchive output;
    write_to_archive(state, output);
    std::stringstream stream;
    output.save_to(stream);
    torch::serialize::InputArchive input;
    input.load_from(stream);

    for (const State& loaded : {load_bytes(stream.str()), read_from_archive(input, UnlistedOps::Refuse).value()}) {
      expect_same_state(loaded, state);
      EXPECT_EQ(bytes_of(loaded), bytes_of(state));
    }
  }
}

}  // namespace
}  // namespace kiln::serialize
