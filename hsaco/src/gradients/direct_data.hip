// The data gradient by its definition.
#include "portable/gradients/direct_data.cu"
