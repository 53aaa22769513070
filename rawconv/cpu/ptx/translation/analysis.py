"""Follow values from register to register, regardless of the order of the instructions."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from rawconv.cpu.ptx.facts import Facts
from rawconv.cpu.ptx.instructions.moves import space_of
from rawconv.cpu.ptx.syntax import Address, Name, Operand, Register, Several, Variable, items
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
        if step.opcode.name in ("selp", "mov", "cvt") or is_kept(step):
            return []
        return [register for register in step.reads if not (step.guard and register in step.writes)]

    # Where the loop was folded into one addition, that writes the register which held the guess.
    swaps = [step for step in code if step.opcode.name == "atom" and ".cas." in step.instruction.opcode]
    expected = [step.operands[2 if step.opcode.has("cas") else 0] for step in swaps] + [*_expected_by_calls(code)]
    spinning = [node for node in nodes if node.in_polling_loop]
    polled = {register for node in spinning for step in node.code if step.semantics.polls for register in step.writes}
    spins = not polled.isdisjoint(_closure(_conditions(spinning), sources))
    # A function with a result may be a flag's reader, called from a loop elsewhere.
    flags = set(writers) if returns_a_value else _closure(_conditions(nodes), sources) if spins else set()
    bit_fields = set(_bit_fields(code, readers))
    return Facts(
        needed=_closure((register for step in code for register in used(step)), originals) - bit_fields,
        hoisted=set(_hoisted(nodes, writers, readers)),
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
                reloads = step.opcode.name == "ld" and space_of(step.opcode) in ("local", "generic")  # in a debug build
                if not (is_copy or reloads or step.opcode.name == "wgmma"):
                    return step
                wanted = wanted.difference(step.writes).union(step.reads if is_copy else ())
        else:
            for earlier in predecessors[node]:
                if fresh := wanted - followed[earlier]:
                    followed[earlier] |= fresh
                    pending.append((earlier, earlier.code, fresh))
    return None


def is_kept(step: Decoded) -> bool:
    """Whether it only puts a value aside, in the thread's own memory."""
    return step.opcode.name == "st" and space_of(step.opcode) in ("local", "param")


def is_generic_store(step: Decoded) -> bool:
    return step.opcode.name == "st" and space_of(step.opcode) == "generic"


def _expected_by_calls(code: list[Decoded]) -> Iterator[Operand]:
    """A debug build calls atomicCAS, with the expected value as its second argument."""
    passed: dict[Operand, Operand] = {}
    for step in code:
        if step.opcode.name == "st" and step.opcode.has("param") and isinstance(step.operands[0], Address):
            passed[step.operands[0].base] = step.operands[1]
        elif step.opcode.name == "call" and len(step.operands) == 3:
            _, callee, arguments = step.operands
            if isinstance(callee, Name) and "atomicCAS" in callee.text:
                yield from (passed[argument] for argument in items(arguments)[1:2] if argument in passed)


def _hoisted(nodes: list[Node], writers: Steps, readers: Steps) -> Iterator[Register]:
    """Loaded values, and their copies, of which only the run can tell whether a thread uses them."""
    homes = {id(member): node for node in nodes for step in node.code for member in step.run or [step]}

    def is_copy(step: Decoded) -> bool:
        is_plain = step.opcode.name == "mov" and len(step.reads) == len(step.writes) == 1
        return is_plain and len(writers[step.writes[0]]) == 1

    def copies(register: Register) -> Iterable[Register]:
        return (step.writes[0] for step in readers[register] if is_copy(step))

    def is_later(reader: Decoded, load: Decoded, register: Register) -> bool:
        if is_kept(reader) or is_generic_store(reader):  # only a generic store's address tells whether it is kept
            return reader.reads[:1] != [register] or not _has_register_base(reader)
        is_conditional = reader.guard is not None or homes[id(reader)] is not homes[id(load)]
        return is_conditional and reader.opcode.name not in ("mov", "selp") and not reader.semantics.steers

    for register, (load, *others) in [(register, steps) for register, steps in writers.items() if steps]:
        if load.opcode.name == "ld" and not others and not load.guard and space_of(load.opcode) in _UNWRITTEN_SPACES:
            held = _closure([register], copies)
            if all(is_copy(reader) or is_later(reader, load, each) for each in held for reader in readers[each]):
                yield from held


def _has_register_base(store: Decoded) -> bool:
    return any(isinstance(operand, Address) and isinstance(operand.base, Register) for operand in store.operands)


def _bit_fields(code: list[Decoded], readers: Steps) -> Iterator[Register]:
    """Words that are loaded only to have some of their bits set, and to be stored where they were."""
    for load in code:
        if load.opcode.name == "ld" and len(load.writes) == 1 and len(load.operands) == 2:
            steps = readers[load.writes[0]]
            for name in ("and", "or"):
                if len(steps) == 1 and steps[0].opcode.name == name and steps[0].writes:
                    steps = readers[steps[0].writes[0]]
            if len(steps) == 1 and steps[0].opcode.name == "st" and steps[0].operands[:1] == load.operands[1:]:
                yield load.writes[0]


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
