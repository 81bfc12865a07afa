#pragma once

#include <kiln/export.h>
#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

#include <cstdint>
#include <initializer_list>
#include <map>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

namespace kiln {

namespace runtime {
class Wrapper;
}

/// One kind of call that a wrapper holds a trace for.
struct Signature {
  struct Input {
    /// The argument's name where the model came from Python ("mask", "batch.ids"), or else its position ("0").
    std::string name;
    c10::ScalarType dtype = c10::kFloat;
    /// Those of the example, where sizes are dynamic.
    std::vector<std::int64_t> sizes;
    std::vector<std::int64_t> strides;
    /// The dimensions whose size may vary, each with what it is: "batch", "2*length".
    std::map<std::int64_t, std::string> dynamic_sizes;
    bool operator==(const Input&) const = default;
  };
  struct Range {
    std::string name;
    std::int64_t min = 1;
    std::int64_t max = 1;
    bool operator==(const Range&) const = default;
  };
  /// In the order that `run` takes and returns them.
  std::vector<Input> inputs;
  std::vector<std::string> outputs;
  bool training = false;
  /// One for each name in the inputs' `dynamic_sizes`.
  std::vector<Range> ranges;
  std::string method = "forward";
  bool operator==(const Signature&) const = default;
};

/// The batch sizes that one trace is to serve.
struct DynamicBatch {
  std::int64_t min = 1;
  std::int64_t max = 64;
  /// The positions of the inputs whose first dimension is the batch. If empty, all whose first size is the first one's.
  std::vector<std::size_t> inputs;
};

/// A size that is to vary, as in `{"length", 1, 512, {{0, 1}, {1, 1}}}` for the second dimension of two inputs.
struct DynamicSize {
  struct Dim {
    std::size_t input = 0;
    std::int64_t dim = 0;
  };
  std::string name;
  std::int64_t min = 1;
  std::int64_t max = 64;
  /// The dimensions that have this size.
  std::vector<Dim> dims;
};

class Compiled;

/// A compiled model. It has the original's parameters, buffers and children, under their own names. Any number of
/// threads may call it at once, for as long as none changes the model.
class KILN_API CompiledImpl : public torch::nn::Module {
 public:
  /// An empty one, for `torch::load` to fill. `kiln::compile` and `kiln::load` make the others.
  CompiledImpl();
  explicit CompiledImpl(std::unique_ptr<runtime::Wrapper> wrapper);
  ~CompiledImpl() override;
  CompiledImpl(const CompiledImpl&) = delete;
  CompiledImpl& operator=(const CompiledImpl&) = delete;

  /// For a model with one input and one output.
  at::Tensor forward(const at::Tensor& input);

  /// For any model: its tensor arguments and results in order, with nested tuples, lists and dicts flattened.
  std::vector<at::Tensor> run(const std::vector<at::Tensor>& inputs);
  std::vector<at::Tensor> run(std::initializer_list<at::Tensor> inputs);
  /// Throws `Cancelled` soon after another thread requests a stop. A plan that is stopped has had no effect.
  std::vector<at::Tensor> run(const std::vector<at::Tensor>& inputs, const std::stop_token& stop);
  /// By the names that `signatures` lists.
  std::vector<at::Tensor> run(const std::map<std::string, at::Tensor>& inputs);

  /// Runs "forward" or another saved method, by the names of the inputs and outputs that `signatures` lists.
  std::map<std::string, at::Tensor> call(const std::string& method, const std::map<std::string, at::Tensor>& inputs);

  /// A model that shares this one's weights and plans, and has its own copy of each tensor that a call writes to. It
  /// runs from the traces that a save would write. No call of this one may be running meanwhile.
  [[nodiscard]] Compiled session() const;

  /// Traces and compiles for such inputs under `no_grad`, and packs the weights. Writes to the inputs and the buffers
  /// are taken back, as are random draws. What the model does only once stays, and so does an assignment to a C++
  /// member. The trace is kept for saving whatever `Options::max_plans` is.
  void warm_up(const std::vector<at::Tensor>& inputs);
  /// The same for each stored signature in the current mode, and for all of its ranges. Sides of value guards that
  /// neither zeros nor ones reach are compiled on their first call.
  void warm_up();

  /// Makes the traces that are saved serve ranges of sizes. The original's code is run at every combination of sizes,
  /// of which there may be 32,768, on the example's elements. Its ops are not computed, and have no effect. A size at
  /// which it does something special gets a trace of its own, or else the file refuses it. Throws `NotTraceable`, with
  /// the reason, where hardly any two sizes can share a trace.
  void declare_dynamic_sizes(const std::vector<at::Tensor>& example, const std::vector<DynamicSize>& sizes);
  /// The same for the batch alone, and for its first 32,768 sizes. It also throws `NotTraceable` unless the original
  /// does the same at a spread of sizes above 1.
  void declare_dynamic_batch(const std::vector<at::Tensor>& example, const DynamicBatch& batch = {});

  [[nodiscard]] std::vector<Signature> signatures() const;

  /// Clones the original too. Where that cannot be cloned, the clone runs from its traces.
  [[nodiscard]] std::shared_ptr<Module> clone(const std::optional<c10::Device>& device = std::nullopt) const override;
  void train(bool on = true) override;
  [[nodiscard]] bool is_training() const noexcept override;
  void to(c10::Device device, c10::ScalarType dtype, bool non_blocking = false) override;
  void to(c10::ScalarType dtype, bool non_blocking = false) override;
  void to(c10::Device device, bool non_blocking = false) override;
  /// The archive is the original's own, with the traces added.
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;
  void pretty_print(std::ostream& stream) const override;

 private:
  friend class runtime::Wrapper;
  void clone_(Module& other, const std::optional<c10::Device>& device) override;
  void adopt(std::unique_ptr<runtime::Wrapper> wrapper);

  std::unique_ptr<runtime::Wrapper> wrapper_;
};

TORCH_MODULE(Compiled);

}  // namespace kiln
