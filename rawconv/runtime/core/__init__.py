"""What every object of a device rests on: its state, its resources and its memory."""
