#pragma once

#include "torch_tpu/csrc/graph/runtime.h"
#include "torch_tpu/csrc/graph/spin_lock.h"

// Each device's pending graph, and when it is cut.
namespace torch_tpu {

constexpr c10::DeviceIndex kMaxDevices = 64;

enum class EagerMode : uint8_t { kFused, kOpByOp, kBlocking };
EagerMode GetEagerMode();
void SetEagerMode(EagerMode mode);

// Guards the pending graphs and which value each storage holds. Never take the GIL while holding it.
SpinLock& GraphLock();

// Appends to the thread's capture, or else to the pending graph. The caller holds the graph's lock.
void Append(c10::DeviceIndex device, Node&& node);

// Ends an op: launches what the eager mode, or the bounds on the pending graph, say must not wait.
void FinishOp(c10::DeviceIndex device);

// A forward pass is under way, so a pending backward pass belongs to the step before: launches it.
void NoteForward(c10::DeviceIndex device);

// Whether NoteForward has launched a backward pass since this was last asked.
bool TakeAccumulating(c10::DeviceIndex device);

// Launches the pending graph up to the end of the last backward pass in it.
void FlushBackward(c10::DeviceIndex device);

// A buffer of this size is now held by nothing but pending nodes.
void NotePinned(c10::DeviceIndex device, int64_t nbytes);

// Launches the whole pending graph, without waiting for it.
void Flush(c10::DeviceIndex device);

// Launches it and waits. Then calls `read`, if given, while no other thread can launch.
void Synchronize(c10::DeviceIndex device, c10::function_ref<void(Runtime&)> read = {});

}  // namespace torch_tpu
