// The data gradient as an implicit GEMM for each phase, on MFMA or WMMA.
#include "amd.h"
#include "portable/gradients/data.cu"
