"""D = A * B + C, with each matrix spread over the lanes of a wave. `numerics` has the sums."""
