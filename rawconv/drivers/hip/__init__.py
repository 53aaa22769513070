"""AMD's runtime and compiler."""
