// The strided copy, which needs nothing of a vendor.
#include "portable/copy.cu"
