"""Flat, global, scratch and buffer loads and stores."""

import functools
import re

import numpy as np

from rawconv.cpu.amdgpu.decoding.instruction import M0
from rawconv.cpu.amdgpu.instructions.context import Context
from rawconv.cpu.amdgpu.instructions.memory import access, addressing, copies, formats, last_word, lds
from rawconv.cpu.amdgpu.instructions.memory.access import Place
from rawconv.cpu.amdgpu.instructions.memory.formats import Format
from rawconv.cpu.amdgpu.waves import Reader, Step, Waves
from rawconv.cpu.machine.values import Value

_NAME = re.compile(r"(?:flat|global|scratch|buffer)_(load|store)_(?:addtid_)?(\w+)")


def _fetcher(context: Context, size: int) -> Reader:
    locate, synchronizing = addressing.locator(context, size), addressing.is_coherent(context)
    load = (
        last_word.first_guess if context.take("guess") else functools.partial(access.load, synchronizing=synchronizing)
    )

    def fetch(waves: Waves) -> Value:
        places = locate(waves)
        if len(places) == 1 and places[0].lanes is waves.lanes:
            return load(waves, places[0])
        data = np.zeros((*waves.shape, size), np.uint8)
        for place in places:
            loaded = load(waves, place)
            data[..., place.start : place.start + place.size] = loaded * place.lanes[..., None]
        return data

    return fetch


def _load_to_lds(context: Context, form: Format) -> Step:
    """Lane after lane from M0 on. The instruction's offset counts on both sides."""
    size = max(form.size, 4)
    address_bits = 18 if context.chip.cdna > 3 else 16
    offsets = (context.modifiers.get("offset", 0) + np.arange(context.width) * (16 if size > 4 else 4)).astype(
        np.uint32
    )
    fetch = _fetcher(context, form.size)

    def step(waves: Waves) -> None:
        address = (waves.scalar[M0] & (1 << address_bits) - 1) + offsets
        data = form.words(fetch(waves)).view(np.uint8)
        if (place := lds.in_range(waves, Place("shared", address, waves.lanes, 0, size), "write")).lanes.any():
            copies.start(waves, place, data)

    return step


def _load(context: Context, form: Format) -> Step:
    fetch, destination = _fetcher(context, form.size), context.operands[0]
    return lambda waves: form.to_registers(waves, destination, fetch(waves))


def _store(context: Context, form: Format) -> Step:
    locate, synchronizing = addressing.locator(context, form.size), addressing.is_coherent(context)
    source = context["vdata"]

    def step(waves: Waves) -> None:
        data = form.from_registers(waves, source)
        for place in locate(waves):
            access.store(waves, place, data, synchronizing)

    return step


def load_or_store(context: Context) -> Step | None:
    match = _NAME.fullmatch(context.name.replace("load_lds", "load"))
    if not match or (form := formats.parse(match[2], context.mode)) is None:
        return None
    build = _store if match[1] == "store" else _load_to_lds if context.take("lds") else _load
    step = build(context, form)
    return lambda waves: step(waves) if waves.any_lane else None


BUILDERS = (load_or_store,)
