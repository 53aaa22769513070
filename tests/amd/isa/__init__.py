"""An interpreter of AMD GPU machine code: gfx908, gfx90a, gfx942, gfx950 and gfx1100.

LLVM disassembles a code object, `decode` turns each line into a function of `Waves`, and `dispatch` runs those over
all the waves of many workgroups at once, as NumPy arrays. An instruction finishes before the next starts, so waits,
hazards and speed are beyond it.
"""
