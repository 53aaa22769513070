// From sm_90 on, a launch may start while the stream's earlier work is still running.
#pragma once
#include "common/platform.h"

namespace rc {

// Call before touching memory. An object that ships is for sm_80, and has a mark here that does nothing. For a later
// GPU, rawconv/kernels/overlap.py puts the two instructions in its place, which spares shipping each kernel twice.
RC_DEVICE void await_earlier_work() {
#ifdef OVERLAP
  asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory");
#elif !RC_AMD
  asm volatile("{.reg .pred await_earlier_work;}" ::: "memory");
#endif
}

}  // namespace rc
