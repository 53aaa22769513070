"""A loaded module: its variables in memory, and its kernels with all that they call."""

import functools
import re
import threading

from rawconv.cpu.machine.checks.gaps import Gap, SharedArray
from rawconv.cpu.machine.heap import Allocation, Heap
from rawconv.cpu.ptx.chips import AMPERE, MOST_ARGUMENT_BYTES, Chip
from rawconv.cpu.ptx.instructions.control import Call
from rawconv.cpu.ptx.parser import parse
from rawconv.cpu.ptx.places import Places
from rawconv.cpu.ptx.site import encode_immediate
from rawconv.cpu.ptx.special import RESERVED_REGISTERS, RESERVED_SHARED
from rawconv.cpu.ptx.syntax import Address, Immediate, Name, Unit, Unsupported, Variable
from rawconv.cpu.ptx.system_calls import SYSTEM_CALLS
from rawconv.cpu.ptx.translation.decode import refusal
from rawconv.cpu.ptx.translation.program import Program
from rawconv.cpu.ptx.types import TYPES
from rawconv.errors import LoadError
from rawconv.objects.formats.binary import align_up

_FUNCTION_WINDOW = 0x74 << 56  # a function's address is only a name for it
_FUNCTION_STRIDE = 16
_RECURSION_BYTES = 8192  # of stack, where its depth cannot be known
_LARGEST_STACK = 512 << 10
_DYNAMIC_SHARED_ALIGN = 16
_GAP = 1024  # between shared arrays in a thorough run; it keeps every alignment that a swizzle needs
_MOST_GAPS = 28  # with which the largest shared memory stays within a matrix descriptor's reach
_BYTE_OF = re.compile(r"0[xX](FF(?:00)*)\((.*)\)", re.IGNORECASE)  # 0xFF00(x): the second byte of an address
_GENERIC = re.compile(r"generic\(([^)]*)\)")


class _Source:
    """What does not depend on where the variables are, and so is shared by every load of the same text."""

    def __init__(self, text: str, chip: Chip) -> None:
        self.unit = parse(text, chip)
        self.places = Places(self.unit)
        self._programs: dict[tuple[str, bool], Program] = {}
        self._lock = threading.Lock()

    def program(self, name: str, thorough: bool) -> Program:
        with self._lock:
            if (name, thorough) not in self._programs:
                if reason := self.unit.functions[name].refusal:
                    raise LoadError(f"the CPU device cannot run {name}: {reason}")
                program = Program(self.unit, self.unit.functions[name], thorough)
                self._check_calls(program)
                self._programs[name, thorough] = program
            return self._programs[name, thorough]

    def _check_calls(self, program: Program) -> None:
        for call in _calls(program):
            name = call.callee
            if isinstance(name, str) and name not in SYSTEM_CALLS and self.unit.functions[name].body is None:
                raise refusal(call.instruction, Unsupported(f"the function {name} is not defined in this module"))


def _calls(program: Program) -> list[Call]:
    return [block.ending for block in program.blocks if isinstance(block.ending, Call)]


_source = functools.lru_cache(maxsize=32)(_Source)


class Module:
    def __init__(self, heap: Heap, text: str, chip: Chip = AMPERE) -> None:
        self.heap = heap
        self.source = _source(text, chip)
        self.unit: Unit = self.source.unit
        self.addresses: dict[Variable | Name, int] = {
            Name(name): _FUNCTION_WINDOW + _FUNCTION_STRIDE * index for index, name in enumerate(self.unit.functions)
        }
        self.allocations: dict[Variable, Allocation] = {}
        self.pointed_to: set[str] = set()  # the functions whose addresses are in variables
        try:
            self._place_variables()
        except BaseException:
            self.unload()
            raise

    def unload(self) -> None:
        while self.allocations:
            self.heap.free(self.allocations.popitem()[1].start)

    def _place_variables(self) -> None:
        variables = [v for v in self.unit.variables if v.space in ("global", "const") and not v.external]
        for variable in variables:
            size = variable.size or len(_elements(variable)) * TYPES[variable.type].itemsize
            allocation = self.allocations[variable] = self.heap.allocate(size, f"the variable {variable.name}")
            allocation.data.fill(0)
            allocation.read_only = variable.space == "const"
            self.addresses[variable] = allocation.start
        for variable in variables:
            try:
                data = b"".join(self._encode(element, variable) for element in _elements(variable))
                if len(data) > self.allocations[variable].size:
                    raise Unsupported("it has too many values")
            except Unsupported as reason:
                raise LoadError(f"cannot initialise {variable.name} at PTX line {variable.line}: {reason}") from None
            self.allocations[variable].data[0, : len(data)] = memoryview(data)

    def _encode(self, text: str, variable: Variable) -> bytes:
        dtype = TYPES[variable.type]
        if text.isdigit() and dtype.itemsize == 1 and text[0] != "0":  # most of every large table
            return bytes([int(text) % 256])
        shift = 0
        if match := _BYTE_OF.fullmatch(text):
            shift, text = 4 * (len(match[1]) - 2), match[2]
        operand = self.unit.scope.operand(_GENERIC.sub(r"\1", text))
        if not isinstance(operand, Immediate):
            symbol, offset = operand if isinstance(operand, Address) else (operand, 0)
            if not isinstance(symbol, Variable | Name) or symbol not in self.addresses:
                raise Unsupported(f"{text!r} has no address")
            if isinstance(symbol, Name):
                self.pointed_to.add(symbol.text)
            operand = Immediate(self.addresses[symbol] + offset)
        if shift:
            operand = Immediate(int(operand.value) >> shift)
        return bytes(encode_immediate(operand, dtype).tobytes())


def _elements(variable: Variable) -> list[str]:
    """The initial values in order. As with ptxas, a short inner list is not padded."""
    return [element.strip() for element in re.findall(r"[^{},\s][^{},]*", variable.initializer or "")]


class LinkedKernel:
    def __init__(self, module: Module, name: str, thorough: bool = False) -> None:
        function = module.unit.functions.get(name)
        if function is None or not function.is_kernel or function.body is None:
            raise LoadError(f"the module has no kernel named {name!r}")
        self.name, self._thorough = name, thorough
        self.module = module
        self.program = module.source.program(name, self._thorough)
        offsets = self.program.layout.argument_offsets
        self.argument_bytes = max((offset + param.size for param, offset in offsets.items()), default=0)
        if self.argument_bytes > MOST_ARGUMENT_BYTES:
            raise LoadError(f"{name} has {self.argument_bytes} bytes of parameters; the limit is {MOST_ARGUMENT_BYTES}")
        self.programs = {name: self.program}
        self.functions_by_address: dict[int, str] = {}
        self.addresses = dict(module.addresses)
        self.addresses.update({param: module.unit.chip.bank_start + offset for param, offset in offsets.items()})
        self.stack_size = self._link(self.program, (), {})
        if self.stack_size > _LARGEST_STACK:
            raise LoadError(f"{name} needs {self.stack_size} bytes of local memory; the limit is {_LARGEST_STACK}")
        self.gaps: tuple[Gap, ...] = ()
        self.static_shared, self.dynamic_start = self._place_shared()

    @functools.cached_property
    def checked(self) -> "LinkedKernel":
        """The build for a thorough run."""
        return LinkedKernel(self.module, self.name, thorough=True)

    def _link(self, program: Program, callers: tuple[Program, ...], stacks: dict[Program, int]) -> int:
        """Bring in all that a function calls, and return the stack that it needs."""
        if program in callers:
            return _RECURSION_BYTES
        if program not in stacks:
            needs = [self._link(callee, (*callers, program), stacks) for callee in self._callees(program)]
            stacks[program] = program.frame_size + max(needs, default=0)
        return stacks[program]

    def _callees(self, program: Program) -> list[Program]:
        functions = self.module.unit.functions
        names = [symbol.text for symbol in program.layout.symbols if isinstance(symbol, Name)]
        for call in _calls(program):
            if isinstance(call.callee, str):
                names.append(call.callee)
            else:
                names += [*sorted(self.module.pointed_to), *self.functions_by_address.values()]
        defined = [name for name in dict.fromkeys(names) if name in functions and functions[name].body is not None]
        callable_names = [name for name in defined if not functions[name].is_kernel]
        for name in callable_names:
            self.programs[name] = self.module.source.program(name, self._thorough)
            self.functions_by_address[self.addresses[Name(name)]] = name
        return [self.programs[name] for name in callable_names]

    def _place_shared(self) -> tuple[int, int]:
        used = {symbol for program in self.programs.values() for symbol in program.layout.symbols}
        variables = [variable for variable in self.module.unit.variables if variable in used]
        dynamic = [variable for variable in variables if variable.space == "shared" and variable.external]
        size = RESERVED_SHARED if any(Name(name) in used for name in RESERVED_REGISTERS) else 0
        last: SharedArray | None = None

        def place(name: str, align: int, extent: int | None) -> int:
            nonlocal last
            before, last = last, SharedArray(name, align_up(size, align), extent)
            if self._thorough and before and len(self.gaps) < _MOST_GAPS:
                last = last._replace(start=align_up(size + _GAP, align))
                self.gaps += (Gap(size, last.start, before, last),)
            return last.start

        for variable in variables:
            if variable.space == "shared" and not variable.external:
                self.addresses[variable] = place(variable.name, variable.align, variable.size)
                size = self.addresses[variable] + variable.size
            elif variable not in self.addresses and variable not in dynamic:
                raise LoadError(
                    f"the variable {variable.name} at PTX line {variable.line} is not defined in the module"
                )
        align = max([_DYNAMIC_SHARED_ALIGN, *(variable.align for variable in dynamic)])
        start = place(dynamic[0].name, align, None) if dynamic else align_up(size, align)
        self.addresses.update(dict.fromkeys(dynamic, start))
        return size, start
