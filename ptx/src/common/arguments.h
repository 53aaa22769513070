// Structs that kernels take by value. The host parses this file for their layout, so it holds plain C only.
#pragma once

// A divisor from 1 to 2^31, with the constants that turn a division by it into a multiplication.
struct Divisor {
  unsigned value;
  unsigned multiplier;
  unsigned shift;
};

// What becomes of a sum: y = round(activation(sum * scale[k] + bias[k])).
struct Epilogue {
  const float* bias;   // one an output channel, or null
  const float* scale;  // likewise
  unsigned activation;
  unsigned out_type;
  unsigned ties_away;  // for integer outputs
  unsigned plain;      // there is no bias, scale or activation
};
