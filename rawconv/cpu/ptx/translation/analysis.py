"""Follow values from register to register, regardless of the order of the instructions."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from rawconv.cpu.ptx.facts import Facts
from rawconv.cpu.ptx.instructions.moves import space_of
from rawconv.cpu.ptx.syntax import Address, Operand, Register, Several, Variable, items
from rawconv.cpu.ptx.translation.flow import Decoded, Node

Steps = dict[Register, list[Decoded]]

_UNWRITTEN_SPACES = ("shared", "local", "generic")
_MEMORY = ("ld", "ldu", "atom", "ldmatrix", "call")
# The operands from which a result that is an address may come.
_KEEPS_ORIGIN = {"mov": (1,), "cvt": (1,), "cvta": (1,), "add": (1, 2), "sub": (1,), "mad": (3,), "selp": (1, 2)}


def find_facts(nodes: list[Node], returns_a_value: bool) -> Facts:
    code = [member for node in nodes for step in node.code for member in step.run or [step]]
    writers: Steps = defaultdict(list)
    readers: Steps = defaultdict(list)
    for step in code:
        for register in step.writes:
            writers[register].append(step)
        for register in step.reads:
            readers[register].append(step)

    def sources(register: Register) -> Iterable[Register]:
        return (read for step in writers[register] if step.opcode.name not in _MEMORY for read in step.reads)

    def copies(register: Register) -> Iterable[Register]:
        return (write for step in readers[register] if step.opcode.name == "mov" for write in step.writes)

    def originals(register: Register) -> Iterable[Register]:
        return (read for step in writers[register] if step.opcode.name in ("mov", "cvt") for read in step.reads)

    def used(step: Decoded) -> list[Register]:
        kept = step.opcode.name == "st" and any(word.startswith(("local", "param")) for word in step.opcode.modifiers)
        if step.opcode.name in ("selp", "mov", "cvt") or kept:
            return []
        return [register for register in step.reads if not (step.guard and register in step.writes)]

    # Where the loop was folded into one addition, that writes the register which held the guess.
    swaps = [step for step in code if step.opcode.name == "atom" and ".cas." in step.instruction.opcode]
    expected = [step.operands[2 if step.opcode.has("cas") else 0] for step in swaps]
    spinning = [node for node in nodes if node.in_polling_loop]
    polled = {register for node in spinning for step in node.code if step.semantics.polls for register in step.writes}
    spins = not polled.isdisjoint(_closure(_conditions(spinning), sources))
    # A function with a result may be a flag's reader, called from a loop elsewhere.
    flags = set(writers) if returns_a_value else _closure(_conditions(nodes), sources) if spins else set()
    return Facts(
        needed=_closure((register for step in code for register in used(step)), originals),
        hoisted=_hoisted(nodes, writers, readers),
        flags=flags,
        guesses=_closure((operand for operand in expected if isinstance(operand, Register)), sources),
        origins=_origins(code, writers, readers),
        accumulators=_closure((write for step in code if step.opcode.name == "wgmma" for write in step.writes), copies),
        unfenced=dict(_unfenced(nodes)),
    )


def _unfenced(nodes: list[Node]) -> Iterator[tuple[int, int]]:
    predecessors: dict[Node, list[Node]] = defaultdict(list)
    for node in nodes:
        for successor in node.successors:
            predecessors[successor].append(node)
    for node in nodes:
        for position, step in enumerate(node.code):
            if step.opcode.name == "wgmma" and step.writes and (writer := _last_writer(node, position, predecessors)):
                yield step.instruction.site, writer.instruction.site


def _last_writer(node: Node, position: int, predecessors: dict[Node, list[Node]]) -> Decoded | None:
    """Walk back from a wgmma, through copies, until each of its registers meets a fence or another wgmma."""
    sums, a = node.code[position].operands[:2]
    taken = {item for item in (*items(sums), *(a.items if isinstance(a, Several) else ())) if type(item) is Register}
    pending, followed = [(node, node.code[:position], taken)], defaultdict[Node, set[Register]](set)
    while pending:
        node, code, wanted = pending.pop()
        for step in (member for each in code[::-1] for member in each.run or [each]):
            if not wanted or (step.opcode.name == "wgmma" and step.opcode.has("fence")):
                break
            if not wanted.isdisjoint(step.writes):
                is_copy = step.opcode.name == "mov" and step.reads
                if not is_copy and step.opcode.name != "wgmma":
                    return step
                wanted = wanted.difference(step.writes).union(step.reads if is_copy else ())
        else:
            for earlier in predecessors[node]:
                if fresh := wanted - followed[earlier]:
                    followed[earlier] |= fresh
                    pending.append((earlier, earlier.code, fresh))
    return None


def _hoisted(nodes: list[Node], writers: Steps, readers: Steps) -> set[Register]:
    homes = {id(member): node for node in nodes for step in node.code for member in step.run or [step]}

    def is_later(reader: Decoded, load: Decoded) -> bool:
        is_conditional = reader.guard is not None or homes[id(reader)] is not homes[id(load)]
        return is_conditional and reader.opcode.name not in ("mov", "selp") and not reader.semantics.steers

    return {
        register
        for register, (load, *others) in ((register, steps) for register, steps in writers.items() if steps)
        if load.opcode.name == "ld" and not others and not load.guard and space_of(load.opcode) in _UNWRITTEN_SPACES
        if all(is_later(reader, load) for reader in readers[register])
    }


def _conditions(nodes: list[Node]) -> list[Register]:
    return [register for node in nodes for step in node.code if step.opcode.name == "bra" for register in step.reads]


def _closure(start: Iterable[Register], following: Callable[[Register], Iterable[Register]]) -> set[Register]:
    found = set(start)
    pending = list(found)
    while pending:
        fresh = set(following(pending.pop())) - found
        found |= fresh
        pending += fresh
    return found


def origin_of(operand: Operand, origins: dict[Register, Variable]) -> Variable | None:
    base = operand.base if isinstance(operand, Address) else operand
    if isinstance(base, Variable):
        return base if base.space == "shared" else None
    return origins.get(base) if isinstance(base, Register) else None


def _origins(code: list[Decoded], writers: Steps, readers: Steps) -> dict[Register, Variable]:
    """Spread each variable to all that may come from it, then drop the registers that may come from elsewhere too."""
    origins: dict[Register, Variable] = {}

    def given_by(step: Decoded) -> list[Variable | None]:
        places = _KEEPS_ORIGIN.get(step.opcode.name, ())
        if not places or len(step.operands) <= max(places) or len(items(step.operands[0])) > 1:
            return [None]
        found = [origin_of(step.operands[place], origins) for place in places]
        if step.opcode.name == "sub" and origin_of(step.operands[-1], origins):  # a distance, not an address
            return [None]
        if step.opcode.name == "add":
            return [found[0] or found[1]] if None in found else [None]
        return found

    pending = code[::-1]
    while pending:
        step = pending.pop()
        if (variable := next(filter(None, given_by(step)), None)) and step.writes and step.writes[0] not in origins:
            origins[step.writes[0]] = variable
            pending += readers[step.writes[0]]
    doubtful = list(origins)
    while doubtful:
        register = doubtful.pop()
        if register in origins and any(
            origin is not origins[register] for step in writers[register] for origin in given_by(step)
        ):
            del origins[register]
            doubtful += [write for step in readers[register] for write in step.writes]
    return origins
