"""Atomic operations, in every kind of memory."""

import re
from typing import NamedTuple

import numpy as np

from rawconv.cpu.amdgpu.decoding.instruction import Operand
from rawconv.cpu.amdgpu.instructions.arithmetic import bits, floats
from rawconv.cpu.amdgpu.instructions.context import Context
from rawconv.cpu.amdgpu.instructions.memory import access, addressing, last_word
from rawconv.cpu.amdgpu.instructions.memory.access import Place
from rawconv.cpu.amdgpu.instructions.operands import DTYPES, reader, writer
from rawconv.cpu.amdgpu.waves import Step, Waves
from rawconv.cpu.machine import atomics
from rawconv.cpu.machine.values import F64, U32, Value
from rawconv.numerics import rounding
from rawconv.numerics.types import FLOATS

_UPDATES: dict[str, atomics.Update | None] = {
    **{"add": np.add, "sub": np.subtract, "rsub": lambda old, value: value - old},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
    **{"min": np.fmin, "max": np.fmax, "min_num": floats.least, "max_num": floats.greatest},
    **dict.fromkeys(("swap", "wrxchg", "storexchg"), atomics.exchange),
    **dict.fromkeys(("cmpswap", "cmpst", "cmpstore")),
    **dict.fromkeys(("csub", "sub_clamp"), lambda old, value: old - np.minimum(old, value)),
    "cond_sub": lambda old, value: np.where(old >= value, old - value, old),
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
}
_NAME = re.compile(rf"(?P<sign>[su](?=m))?(?P<update>pk_add|{'|'.join(_UPDATES)})(?:_(?P<type>x2|b?[buif]\d\d))?")


class Atomic(NamedTuple):
    update: atomics.Update | None  # None compares and swaps
    type_name: str

    @property
    def size(self) -> int:
        return DTYPES[self.type_name].itemsize

    def operands(self, data: Operand) -> list[Operand]:
        """A comparison's operand holds the new value, then the expected one."""
        return [data] if self.update else [data._replace(number=data.number + self.size // 4), data]


def _add_pairs(name: str) -> atomics.Update:
    form = FLOATS[name]

    def add(old: Value, value: Value) -> Value:
        a, b = (rounding.decode(bits.items(bits.as_bytes(word), 16), form).astype(F64) for word in (old, value))
        return rounding.encode(rounding.odd_sum(a, b), form).view(U32)[..., 0]

    return add


def parse(suffix: str) -> Atomic | None:
    """Of "add", "smax_x2", "pk_add_bf16", "min_num_f32" and the like."""
    if not (match := _NAME.fullmatch(suffix)):
        return None
    if match["update"] == "pk_add":
        return Atomic(_add_pairs("fp16" if match["type"] == "f16" else "bf16"), "b32")
    spelled = f"{'i' if match['sign'] == 's' else 'u'}{64 if match['type'] else 32}"
    return Atomic(_UPDATES[match["update"]], match["type"] if match["type"] in DTYPES else spelled)


def _step(atomic: Atomic, locate: addressing.Locate, sources: list[Operand], destination: Operand | None) -> Step:
    readers = [reader(source, atomic.type_name) for source in sources]
    write = writer(destination, atomic.type_name) if destination else None

    def step(waves: Waves) -> None:
        if not waves.any_lane:
            return
        old = np.zeros(waves.shape, DTYPES[atomic.type_name])
        for place in locate(waves):
            if place.size == atomic.size:  # a buffer drops an atomic that is partly out of range
                old = last_word.update(waves, place, atomic.update, *(read(waves) for read in readers))
        if write:
            write(waves, old)

    return step


def in_vector_memory(context: Context) -> Step | None:
    space, _, suffix = context.name.partition("_atomic_")
    if space not in ("flat", "global", "buffer") or (atomic := parse(suffix)) is None:
        return None
    destination = context["vdata"] if space == "buffer" and context.instruction.returns else context.get("vdst")
    addressing.is_coherent(context)
    return _step(atomic, addressing.locator(context, atomic.size), atomic.operands(context["vdata"]), destination)


def in_lds(context: Context) -> Step | None:
    if not context.name.startswith("ds_") or (atomic := parse(context.name[3:].replace("_rtn", ""))) is None:
        return None
    address, offset = reader(context["vaddr"], "u32"), context.take("offset")
    sources = [operand for operand in context.operands if operand.field.startswith("data")]
    if "cmpstore" in context.name:  # RDNA has the expected value last
        sources.reverse()

    def locate(waves: Waves) -> list[Place]:
        return [Place("shared", address(waves) + offset, waves.lanes, 0, atomic.size)]

    return _step(atomic, locate, sources, context.get("vdst"))


def count_lanes(context: Context) -> Step | None:
    """Once for the wave, a counter moves by the number of enabled lanes, and each of them gets its old value.

    The offset is the whole address, as AMD's guides say and MIOpen's Winograd kernels need: M0 has no part in it.
    """
    if (update := {"ds_append": np.add, "ds_consume": np.subtract}.get(context.name)) is None:
        return None
    address, write = np.full((1, 1), context.take("offset"), U32), writer(context["vdst"], "b32")

    def step(waves: Waves) -> None:
        if waves.any_lane:
            counts = waves.lanes.sum(axis=1, keepdims=True, dtype=U32)
            place = Place("shared", address, (counts > 0) & (waves.lane_numbers == 0), 0, 4)
            write(waves, access.update(waves, place, update, counts)[:, :1])

    return step


BUILDERS = (in_vector_memory, in_lds, count_lanes)
