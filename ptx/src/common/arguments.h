// Structs that kernels take by value. The host parses this file for their layout, so it holds plain C only.
#pragma once

// A divisor from 1 to 2^31, with the constants that turn a division by it into a multiplication.
struct Divisor {
  unsigned value;
  unsigned multiplier;
  unsigned shift;
};

// What becomes of a sum: y = round(activation(sum * scale[k] + bias[k] + residual)).
struct Epilogue {
  const void* bias;      // one an output channel, or null
  const void* scale;     // likewise
  const void* residual;  // of the output's shape and type, or null. It may be the output itself.
  unsigned bias_type;    // fp32, fp16 or bf16
  unsigned scale_type;
  unsigned activation;
  unsigned out_type;
  unsigned ties_away;  // for integer outputs
  unsigned plain;      // there is no bias, scale, residual or activation
};
