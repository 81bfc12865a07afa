#pragma once

#include <string_view>

#include "compiler/ir/recording.h"
#include "runtime/engine/store.h"

namespace kiln::runtime {

constexpr std::string_view kReadsRandomNumber = "it reads a random number out of a tensor";

/// Whether its value guards hold random numbers that can fall in more ways than a signature may have sides.
/// A coin's toss, as in `if torch.rand(1) < p`, is not one.
bool reads_random_number(const ir::Recording& recording);

/// An entry that was refused for that cause, from a call that differs from this one in its tensors alone. A random
/// transform meets images of ever new sizes, and each would be traced in vain.
const Entry* refused_for_random_reads(Call& call, const Store::Version& version);

}  // namespace kiln::runtime
