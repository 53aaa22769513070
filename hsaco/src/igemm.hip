// Convolution as an implicit GEMM, and plain GEMM, on MFMA or WMMA.
#include "amd.h"
#include "portable/igemm.cu"
