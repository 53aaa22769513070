// The gradient of a bias.
#include "portable/gradients/bias.cu"
