// Shift convolution on MFMA or WMMA.
#include "amd.h"
#include "portable/shift.cu"
