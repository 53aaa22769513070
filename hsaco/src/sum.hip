// Adds up the parts of split sums.
#include "portable/sum.cu"
