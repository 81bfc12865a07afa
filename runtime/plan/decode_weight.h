#pragma once

namespace kiln::runtime {

/// Gives the dispatcher `kiln::decode_weight`, which docs/file-format.md defines, unless it has it.
void register_decode_weight();

}  // namespace kiln::runtime
