"""What each PTX instruction does: one table a family."""
