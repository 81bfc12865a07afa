#pragma once

#include <c10/core/InferenceMode.h>
#include <torch/csrc/autograd/edge.h>

#include <string>

#include "runtime/autograd/derivation.h"

/// A *joint* recording holds a trace's forward pass and then its backward pass, as the ops below autograd. So the
/// derivatives are PyTorch's own.
namespace kiln::runtime {

struct Joint {
  /// Why there is none, as a clause. Where it is set, the rest means nothing.
  std::string refusal;
  /// Its inputs are the sources, and then a gradient for each seeded output. Its outputs are the delivered ones, and
  /// then the gradients of the sources in `differentiated`.
  ir::Recording recording;
  std::vector<at::Tensor> captures;
  std::vector<std::size_t> differentiated;
  /// By source: whether autograd's graph leads to it from a seeded output.
  std::vector<bool> is_reached;
};

/// What a joint recording is likely to be at other sizes.
struct Forecast {
  const ir::Recording* example = nullptr;
  const ir::Trace* symbolic = nullptr;
  std::span<const std::int64_t> symbols;
};

/// Replays `trace`, which has no captures, and differentiates the outputs that are `seeded`. That has no effect. With a
/// forecast it computes nothing, and gives a refusal where the ops are others.
Joint record_joint(const ir::Trace& trace, const Derivation& derivation, std::span<const at::Tensor> sources,
                   const std::vector<bool>& seeded, const Forecast* forecast = nullptr);

/// `torch::autograd::grad` between edges. A gradient is undefined where no root reaches the target.
std::vector<at::Tensor> differentiate(const std::vector<torch::autograd::Edge>& roots,
                                      const std::vector<at::Tensor>& seeds,
                                      const std::vector<torch::autograd::Edge>& targets, bool keeps_graph,
                                      bool creates_graph);

/// While it lives, autograd records this thread's ops plainly, whatever modes and hooks the caller has set.
class PlainAutograd {
 public:
  PlainAutograd();
  ~PlainAutograd();
  PlainAutograd(const PlainAutograd&) = delete;
  PlainAutograd& operator=(const PlainAutograd&) = delete;

 private:
  c10::InferenceMode ordinary_{false};
  c10::impl::ExcludeDispatchKeyGuard no_autocast_{c10::autocast_dispatch_keyset};
  bool hooks_were_off_;
};

}  // namespace kiln::runtime
