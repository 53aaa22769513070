"""An mbarrier object. Its 64 bits are opaque to a kernel: here they hold only the parity of the current phase."""

from rawconv.cpu.machine.access import Location
from rawconv.cpu.machine.checks.history import History
from rawconv.cpu.machine.checks.views import View
from rawconv.cpu.machine.faults import Fault

SIZE = 8
LARGEST_COUNT = (1 << 20) - 1
PHASE_SHIFT = 63


class MBarrier:
    def __init__(self, location: Location, count: int, history: History) -> None:
        self._history = history
        self.released: View = {}  # by all arrivals so far
        self.completed: View = {}  # what a wait acquires
        self.block, self.offset = location.copy, location.offset
        self._cells = location.region.cells(SIZE)
        self.expected = self.pending = count  # arrivals: of each phase, and still to come in this one
        self.phase = 0
        self.bytes_expected = self.bytes_completed = 0  # in this phase; the tx-count is their difference
        self.last_transfer: tuple[tuple[int, int], int] | None = None  # the thread and the site
        self._show()

    def __str__(self) -> str:
        return f"the mbarrier at shared address {self.offset}"

    @property
    def state(self) -> int:
        """What an arrival returns."""
        return self.phase % 2 << PHASE_SHIFT | self.pending

    def arrive(self, count: int, where: tuple[int, int]) -> None:
        if count > self.pending:
            what = f"{self} gets more arrivals than its phase {self.phase} expects: {self.describe_phase()}"
            raise Fault(what, where, kind="mbarrier")
        self.pending -= count
        self._advance()

    def expect(self, size: int) -> None:
        self.bytes_expected += size

    def complete(self, size: int, where: tuple[int, int], site: int) -> None:
        self.bytes_completed += size
        self.last_transfer = where, site
        self._advance()

    def describe_phase(self) -> str:
        text = f"{self.expected - self.pending} of {self.expected} arrivals have come"
        if self.bytes_expected or self.bytes_completed:
            text += f", and {self.bytes_completed} bytes where {self.bytes_expected} are expected"
        return text

    def _advance(self) -> None:
        if self.pending == 0 and self.bytes_expected == self.bytes_completed:
            self.phase += 1
            self.completed = {**self.released, self: self._history.now}
            self.pending = self.expected
            self.bytes_expected = self.bytes_completed = 0
            self._show()

    def _show(self) -> None:
        self._cells[self.block, self.offset // SIZE] = self.phase % 2 << PHASE_SHIFT
