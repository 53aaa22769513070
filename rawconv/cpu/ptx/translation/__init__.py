"""From a function's instructions to closures that run."""
