// Direct convolution, which needs nothing of a vendor.
#include "portable/direct.cu"
