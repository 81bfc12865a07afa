#pragma once

#include <kiln/profile.h>

#include <functional>

namespace kiln::runtime {

/// Warms `call` up, then repeats it under `no_grad` for a quarter of a second, timing the plans that this thread runs.
Profile profile_calls(const std::function<void()>& call);

}  // namespace kiln::runtime
