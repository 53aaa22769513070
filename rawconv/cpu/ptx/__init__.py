"""The PTX emulator."""
