"""Instructions that are functions of registers."""
