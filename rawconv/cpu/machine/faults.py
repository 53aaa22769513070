"""A kernel's mistake, as the code that finds it knows it. The launch turns it into words that say where."""


class Fault(Exception):
    """Raise it if the kernel cannot go on, and otherwise give it to `Memory.report`.

    A site is an emulator's own number for an instruction.
    """

    def __init__(
        self,
        what: str,
        where: tuple[int, int],
        *,
        kind: str = "fault",
        site: int | None = None,
        address: int | None = None,
        advice: str = "",
    ) -> None:
        super().__init__(what)
        self.what = what
        self.where = where  # the block within its batch, and the thread
        self.kind = kind  # a stable word, by which a finding is waived
        self.site = site
        self.address = address  # in global memory, to be explained by the allocation nearest to it
        self.advice = advice
        self.time = 0  # in the launch's history; some are reported later than they happen
        self.other: tuple[int, int] | None = None  # in a race, the other thread and the site of its access
        self.other_block: int | None = None  # its number in the grid, if it is another block
