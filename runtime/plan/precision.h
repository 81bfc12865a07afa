#pragma once

#include <ATen/core/TensorBody.h>
#include <kiln/options.h>

#include <map>
#include <memory>
#include <span>
#include <vector>

#include "compiler/ir/graph.h"

namespace kiln::runtime {

class Plan;

ir::Encoding encoding_of(Precision precision);

/// Whether a lossless encoding holds each value of a dense float32 tensor, as where a checkpoint was widened.
bool fits(const at::Tensor& weight, ir::Encoding encoding);

/// The weights that `Options::full_precision` names. It keeps none alive. Safe to use from many threads.
class SparedWeights {
 public:
  void assign(std::span<const at::Tensor> weights);
  /// Whether the tensor lies in the memory of one.
  [[nodiscard]] bool has(const at::Tensor& tensor) const;

 private:
  std::vector<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> weights_;
};

/// Beside `captures`. A lossless one is a guess from a sample, which the plan checks whenever it packs the weight.
std::vector<ir::Encoding> choose_encodings(std::span<const at::Tensor> captures, const Options& options,
                                           const SparedWeights& spared);

/// While it lives, the plans that this thread runs give their lower precision to one weight alone, or to none.
class PrecisionTrial {
 public:
  explicit PrecisionTrial(at::Tensor weight = {});
  ~PrecisionTrial();
  PrecisionTrial(const PrecisionTrial&) = delete;
  PrecisionTrial& operator=(const PrecisionTrial&) = delete;

  /// Null outside a trial.
  static PrecisionTrial* current();
  [[nodiscard]] bool narrows(const at::Tensor& capture) const;

  /// By what they were built from, the plans that stand in for others.
  std::map<std::shared_ptr<const void>, std::shared_ptr<const Plan>> plans;

 private:
  at::Tensor weight_;
  PrecisionTrial* outer_;
};

}  // namespace kiln::runtime
