// The weight gradient as an implicit GEMM over the pixels, on MFMA or WMMA.
#include "amd.h"
#include "portable/gradients/weights.cu"
