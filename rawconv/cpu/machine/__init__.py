"""What the emulators share: memory, faults and races."""
