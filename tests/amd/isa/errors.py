class Fault(Exception):
    """The kernel did something wrong: it left its memory, raced or hung."""


class UnknownInstruction(NotImplementedError):
    """The interpreter lacks an instruction, an operand or a modifier. That is never the kernel's fault."""
