"""Feed seeded mutations of code objects to the readers, and what they accept to everything downstream.

    python tools/fuzz_objects.py --cases 20000            # for each of the samples that the tests build
    python tools/fuzz_objects.py --cases 500 FILE...      # or for your own files

A fault is any exception but a rawconv error, or a case that takes too much time or memory. Exits with 1 on any.
"""

import argparse
import ast
import functools
import importlib
import json
import random
import re
import resource
import sys
import time
import traceback
from collections import Counter
from pathlib import Path

import rawconv as rc
from rawconv.cli import inspect_text
from rawconv.cli.common import progress
from rawconv.objects.emit.c_header import emit_c
from rawconv.objects.emit.python_module import emit_python
from rawconv.objects.formats import elf
from rawconv.objects.records import json_listing
from rawconv.objects.variants import all_symbols, variants

MAX_CPU_SECONDS = 5.0
MAX_ADDRESS_SPACE = 1 << 30
EDGE_NUMBERS = [0, 1, 2, 7, 64, 0x7F, 0x80, 0xFF, 0x7FFF, 0xFFFF, 2**31 - 1, 2**31, 2**32 - 1, 2**63, 2**64 - 1]
TOKENS = [
    b".entry ",
    b".param ",
    b".align 0 ",
    b"/*",
    b"//",
    b'"',
    b"{",
    b"}",
    b"(",
    b"[",
    b"9" * 30,
    b"\x1b[2J",
    b"_Z",
]
HEADER_BYTES = 128


@functools.cache
def debug_spans(data: bytes) -> list[range]:
    """Where the types are described, which is a small part of an object that has them."""
    if not data.startswith(elf.MAGIC):
        return [range(*found.span(1)) for found in re.finditer(rb"\.debug_(?:info|abbrev)\s*\{([^}]+)", data)]
    wanted = (".debug_info", ".debug_abbrev", ".debug_str_offsets")
    return [
        range(s.offset, s.offset + s.size)
        for s in elf.Elf(memoryview(data), "ELF").sections
        if s.name in wanted and s.size
    ]


def mutate(data: bytes, rng: random.Random) -> bytes:
    """A few edits, aimed at headers and at bytes that are not zero, since most others are only filler."""
    mutant = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 4, 16])):
        if not mutant:
            break
        position = rng.randrange(min(len(mutant), HEADER_BYTES) if rng.random() < 0.15 else len(mutant))
        if debug_spans(data) and rng.random() < 0.8:
            position = min(rng.choice(rng.choice(debug_spans(data))), len(mutant) - 1)
        if rng.random() < 0.6 and (found := re.compile(rb"[^\0]").search(mutant, position)):
            position = found.start()
        edit = rng.choices(
            ["bit", "byte", "number", "nudge", "copy", "token", "delete", "cut"], [4, 4, 6, 3, 2, 1, 1, 1]
        )
        width = rng.choice([1, 2, 4, 8])
        field = slice(position - position % width, position - position % width + width)
        match edit[0]:
            case "bit":
                mutant[position] ^= 1 << rng.randrange(8)
            case "byte":
                mutant[position] = rng.randrange(256)
            case "number":
                mutant[field] = (rng.choice([*EDGE_NUMBERS, len(data)]) % 256**width).to_bytes(width, "little")
            case "nudge":
                nudged = int.from_bytes(mutant[field], "little") + rng.randint(-16, 16)
                mutant[field] = (nudged % 256**width).to_bytes(width, "little")
            case "copy":
                piece = data[rng.randrange(len(data)) :][: rng.choice([4, 16, 64])]
                mutant[position : position + len(piece)] = piece
            case "token":
                token = rng.choice(TOKENS)
                mutant[position : position + rng.choice([0, len(token)])] = token
            case "delete":
                del mutant[position : position + rng.choice([1, 8, 64])]
            case "cut":
                del mutant[position:]
    return bytes(mutant)


def exercise(data: bytes, original: rc.CodeObject, rng: random.Random) -> str:
    """Returns how the case ended, and raises on a fault."""
    try:
        code = rc.read(data)
    except rc.FormatError as error:
        assert str(error).isprintable(), f"the message is not one plain line: {error!r}"
        return "refused"
    assert all(image.data for image in code.images)
    if [dict(image.kernels) for image in code.images] == [dict(image.kernels) for image in original.images]:
        return "read as before"

    symbols = all_symbols(code)
    found = variants(code, symbols)
    texts = [
        *inspect_text.in_full(code, found, True),
        *inspect_text.summary(code, symbols, True),
        str(rc.diff(original, code)),
    ]
    for variant in found:
        texts.append(str(rc.explain(variant.signature, rng.randbytes(rng.randrange(64)))))
    texts.append(emit_c([variant for variant in found if variant.signature.size is not None], "fuzz"))
    json.loads("".join(json_listing(code)))
    ast.parse(emit_python(found, "fuzz"))
    assert all(text.replace("\n", "").isprintable() for text in texts), "a control character reached the output"
    return "read with changes"


def fuzz(name: str, data: bytes, cases: int, seed: int = 0) -> tuple[Counter[str], list[str]]:
    """How the cases ended, and each fault. A case depends only on the data, the name, the seed and its number."""
    original = rc.read(data)
    outcomes: Counter[str] = Counter()
    faults = []
    for case in range(cases):
        rng = random.Random(f"{name} {seed} {case}")
        started = time.process_time()
        try:
            outcomes[exercise(mutate(data, rng), original, rng)] += 1
        except Exception:
            faults.append(f"{name}, seed {seed}, case {case}:\n{traceback.format_exc(limit=-3)}")
        if (seconds := time.process_time() - started) > MAX_CPU_SECONDS:
            faults.append(f"{name}, seed {seed}, case {case}: took {seconds:.1f} s")
    return outcomes, faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--cases", type=int, default=1000, help="for each file")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    samples = {path.name: path.read_bytes() for path in options.files}
    if not samples:
        sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
        samples = importlib.import_module("tests.objects.building").corpus()

    # From here a huge allocation is a MemoryError, and so a fault.
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + MAX_ADDRESS_SPACE, resource.getrlimit(resource.RLIMIT_AS)[1]))
    total = 0
    with progress(len(samples)) as start:
        for name, data in samples.items():
            start(name)
            outcomes, faults = fuzz(name, data, options.cases, options.seed)
            print(*faults, f"{name}: {dict(outcomes)}, {len(faults)} faults", sep="\n", flush=True)
            total += len(faults)
    print(f"{options.cases * len(samples)} cases, {total} faults")
    return 1 if total else 0


if __name__ == "__main__":
    sys.exit(main())
