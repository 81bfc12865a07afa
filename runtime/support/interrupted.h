#pragma once

namespace kiln::runtime {

/// A second base of a host's errors that are not the model's, such as the one for Ctrl-C. The engine lets them pass.
class Interrupted {};

}  // namespace kiln::runtime
