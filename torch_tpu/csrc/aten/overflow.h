#pragma once

#include "torch_tpu/csrc/aten/frontend.h"

// Raises where the CPU does for a number that does not fit its dtype. Which numbers an op converts, and to which dtype,
// is written only in its CPU kernel. So that kernel is asked, once for each signature.
namespace torch_tpu {

// Which two of the dtypes' limits a number lies between. The range is part of a signature but not of a graph's hash,
// so a number that crosses a limit is checked again without compiling anything.
uint64_t Range(double number);

// If a number is near the limit of one of the call's dtypes, tries a tiny copy of the call on the CPU.
void CheckNumbersFit(const Call& call);

}  // namespace torch_tpu
