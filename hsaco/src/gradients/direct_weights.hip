// The weight gradient by its definition.
#include "portable/gradients/direct_weights.cu"
