"""What each instruction does. A builder turns one into a step: a function of `Waves`."""
