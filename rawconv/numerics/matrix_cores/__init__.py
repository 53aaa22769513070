"""What a matrix instruction computes, bit for bit, for the references and both emulators.

multiply_add(a, b, c, unit("sm_90", "fp16"))
"""

from rawconv.numerics.matrix_cores.products import multiply_add
from rawconv.numerics.matrix_cores.units import Unit, scalar_unit, unit

__all__ = ["Unit", "multiply_add", "scalar_unit", "unit"]
