#pragma once

#include <ATen/core/TensorBase.h>

#include <stdexcept>

namespace kiln::record {

/// Why a run cannot be traced, as a clause: "it calls aten::set_". It never leaves the recorder.
class Untraceable : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The same, where the cause may be gone by the next call.
class Unsettled : public Untraceable {
 public:
  using Untraceable::Untraceable;
};

/// What changes the meaning of ATen calls on this thread ("torch.jit.trace"), or null.
const char* active_mode();

/// What kind of tensor this is ("a sparse tensor"), or null for a dense one on the CPU, which a trace can hold.
const char* unusual_kind(const at::TensorBase& tensor);

/// The same for an input or capture, whose memory must also hold its values as they are.
const char* unusual_external_kind(const at::TensorBase& tensor);

}  // namespace kiln::record
