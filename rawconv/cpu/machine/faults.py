"""What stops a running kernel. The launch turns it into a KernelError that says where."""

from rawconv.cpu.ptx.syntax import Instruction


class Fault(Exception):
    def __init__(self, what: str, where: tuple[int, int], *, address: int | None = None, advice: str = "") -> None:
        super().__init__(what)
        self.what = what
        self.where = where  # the block within its batch, and the thread
        self.address = address  # in global memory, to be explained by the allocation nearest to it
        self.advice = advice
        self.instruction: Instruction | None = None
        self.other: tuple[int, int] | None = None  # in a race, the other thread and the PTX line of its access
