#include <kiln/compiled.h>
#include <kiln/error.h>

#include <algorithm>
#include <ostream>

#include "runtime/api/wrapper.h"
#include "runtime/sizes/describe.h"
#include "serialize/archive.h"

namespace kiln {
namespace {

using runtime::Wrapper;

Signature public_signature(const ir::GuardedTrace& guarded) {
  const ir::Trace& trace = guarded.trace;
  const std::vector<bool>& training = guarded.signature.training;
  Signature signature{{}, runtime::leaf_names(guarded.results), !training.empty() && training.front()};
  const std::vector<std::string> names = runtime::leaf_names(guarded.signature.arguments);
  for (std::size_t i = 0; i < names.size(); ++i) {
    const ir::InputSpec& spec = guarded.signature.inputs[i];
    signature.inputs.push_back({names[i], static_cast<c10::ScalarType>(spec.dtype), spec.sizes, spec.strides});
    if (trace.symbols.empty()) continue;
    const std::vector<ir::Expression>& sizes = trace.sizes[trace.inputs[i]];
    for (std::int64_t d = 0; d < std::ssize(sizes); ++d) {
      if (sizes[d].kind == ir::Expression::Kind::Constant) continue;
      signature.inputs.back().dynamic_sizes[d] = ir::spell(sizes[d], trace.symbols);
    }
  }
  for (const ir::Symbol& symbol : trace.symbols)
    signature.ranges.push_back({symbol.name, symbol.lowest, symbol.highest});
  if (!guarded.method.empty()) signature.method = guarded.method;
  return signature;
}

}  // namespace

CompiledImpl::CompiledImpl()
    : CompiledImpl(std::make_unique<Wrapper>(serialize::State{.name = "an empty kiln::Compiled"}, std::nullopt)) {}

CompiledImpl::CompiledImpl(std::unique_ptr<Wrapper> wrapper) : Module("kiln::Compiled") { adopt(std::move(wrapper)); }

CompiledImpl::~CompiledImpl() = default;

void CompiledImpl::adopt(std::unique_ptr<Wrapper> wrapper) {
  wrapper_ = std::move(wrapper);
  wrapper_->show_in(*this);
}

at::Tensor CompiledImpl::forward(const at::Tensor& input) {
  std::vector<at::Tensor> outputs = wrapper_->run({&input, 1});
  if (outputs.size() != 1) {
    throw Error("forward returns one tensor, but the model gave " + std::to_string(outputs.size()) +
                ". Call run instead.");
  }
  return std::move(outputs.front());
}

std::vector<at::Tensor> CompiledImpl::run(const std::vector<at::Tensor>& inputs) { return wrapper_->run(inputs); }

std::vector<at::Tensor> CompiledImpl::run(std::initializer_list<at::Tensor> inputs) {
  return wrapper_->run(std::span(inputs));
}

std::vector<at::Tensor> CompiledImpl::run(const std::vector<at::Tensor>& inputs, const std::stop_token& stop) {
  return wrapper_->run(inputs, stop);
}

std::vector<at::Tensor> CompiledImpl::run(const std::map<std::string, at::Tensor>& inputs) {
  return wrapper_->run(inputs);
}

std::map<std::string, at::Tensor> CompiledImpl::call(const std::string& method,
                                                     const std::map<std::string, at::Tensor>& inputs) {
  return wrapper_->call(method, inputs);
}

Compiled CompiledImpl::session() const { return {std::make_shared<CompiledImpl>(wrapper_->session())}; }

void CompiledImpl::warm_up(const std::vector<at::Tensor>& inputs) { wrapper_->warm_up(inputs); }

void CompiledImpl::warm_up() { wrapper_->warm_up_stored(); }

void CompiledImpl::declare_dynamic_batch(const std::vector<at::Tensor>& example, const DynamicBatch& batch) {
  wrapper_->declare(runtime::DeclaredSizes::of(example, batch));
}

void CompiledImpl::declare_dynamic_sizes(const std::vector<at::Tensor>& example,
                                         const std::vector<DynamicSize>& sizes) {
  wrapper_->declare(runtime::DeclaredSizes::of(example, sizes));
}

std::vector<Signature> CompiledImpl::signatures() const {
  std::vector<Signature> signatures;
  for (const auto& guarded : wrapper_->traces()) {
    Signature signature = public_signature(*guarded);
    if (std::ranges::find(signatures, signature) == signatures.end()) signatures.push_back(std::move(signature));
  }
  return signatures;
}

std::shared_ptr<torch::nn::Module> CompiledImpl::clone(const std::optional<c10::Device>& device) const {
  return std::make_shared<CompiledImpl>(wrapper_->clone(device));
}

void CompiledImpl::clone_(Module& other, const std::optional<c10::Device>& device) {
  const auto* source = other.as<CompiledImpl>();
  TORCH_CHECK(source != nullptr, "Attempted to clone a ", other.name(), " into a kiln::Compiled");
  adopt(source->wrapper_->clone(device));
}

void CompiledImpl::train(bool on) {
  if (!wrapper_->members()) Module::train(on);
  wrapper_->train(on);
}

bool CompiledImpl::is_training() const noexcept {
  return wrapper_->members() ? wrapper_->members()->is_training() : Module::is_training();
}

void CompiledImpl::to(c10::Device device, c10::ScalarType dtype, bool non_blocking) {
  if (wrapper_->members()) wrapper_->members()->to(device, dtype, non_blocking);
}

void CompiledImpl::to(c10::ScalarType dtype, bool non_blocking) {
  if (wrapper_->members()) wrapper_->members()->to(dtype, non_blocking);
}

void CompiledImpl::to(c10::Device device, bool non_blocking) {
  if (wrapper_->members()) wrapper_->members()->to(device, non_blocking);
}

void CompiledImpl::save(torch::serialize::OutputArchive& archive) const {
  if (wrapper_->members()) wrapper_->members()->save(archive);
  serialize::write_to_archive(wrapper_->snapshot_to_save(), archive);
}

void CompiledImpl::load(torch::serialize::InputArchive& archive) {
  // An original is the truth, and is traced again; the archive's traces would add nothing.
  auto state = wrapper_->engine().has_original()
                   ? std::nullopt
                   : serialize::read_from_archive(archive, serialize::UnlistedOps::Refuse);
  if (!state) {
    if (wrapper_->is_empty()) {
      throw FormatError(
          "The archive holds a plain module and no traces. Load it into that module, or into its wrapper.");
    }
    if (wrapper_->members()) wrapper_->members()->load(archive);
    return;
  }
  // An optimizer may hold the present tensors, so they stay and take the archive's values.
  if (!wrapper_->is_empty()) runtime::move_weights_into(runtime::ModuleTree(wrapper_->members()).table(), *state);
  adopt(std::make_unique<Wrapper>(*state, std::nullopt));
}

void CompiledImpl::pretty_print(std::ostream& stream) const {
  stream << "kiln::Compiled(" << wrapper_->engine().report().name << ")";
}

}  // namespace kiln
