"""What the emulators share: memory, streams, the batches of a grid, faults and races."""
