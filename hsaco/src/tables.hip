// Implicit GEMM driven by host-built tables, on MFMA or WMMA.
#include "amd.h"
#include "portable/tables.cu"
