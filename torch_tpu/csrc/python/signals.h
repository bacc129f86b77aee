#pragma once

#include <memory>

namespace torch_tpu {

// Python runs a signal handler between any two bytecodes of the main thread, ours included. A handler that reads a
// tensor must not run under the launch lock or inside a capture, so until the result is dropped, signals are only
// noted. Ctrl-C's default handler is left alone: it only raises, and the runtime can be interrupted anywhere.
std::shared_ptr<void> DeferSignalHandlers();

}  // namespace torch_tpu
