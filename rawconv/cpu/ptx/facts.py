"""What a function does with the values that it loads, which tells a mistake from an idiom."""

from dataclasses import dataclass, field

from rawconv.cpu.machine.access import Access
from rawconv.cpu.ptx.syntax import Operand, Register, Variable


@dataclass
class Facts:
    needed: set[Register] = field(default_factory=set)  # more is done with them than selecting or keeping them
    hoisted: set[Register] = field(default_factory=set)  # loaded ahead of the branch that decides whether to use them
    flags: set[Register] = field(default_factory=set)  # they steer a function that spins on such a value
    guesses: set[Register] = field(default_factory=set)  # they become what a compare-and-swap expects
    origins: dict[Register, Variable] = field(default_factory=dict)  # the shared variable that each points into
    accumulators: set[Register] = field(default_factory=set)  # they may hold a wgmma's result
    # By a wgmma's site: that of an instruction which may write one of its registers with no fence in between.
    unfenced: dict[int, int] = field(default_factory=dict)

    def refine_load(self, access: Access, results: tuple[Operand, ...], volatile: bool) -> Access:
        """A volatile load is an ordinary one, unless it reads a flag. The first guess of a CAS loop may be stale."""
        size = access.size // len(results)
        at_once = [at for at, result in enumerate(results) if result in self.needed and result not in self.hoisted]
        needed = tuple(slice(at * size, (at + 1) * size) for at in at_once)
        if volatile:
            access = access._replace(synchronizing=not self.flags.isdisjoint(results))
        return access._replace(
            needed=needed, synchronizing=access.synchronizing or not self.guesses.isdisjoint(results)
        )
