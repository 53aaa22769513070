"""`rawconv conv`."""

import dataclasses
import fnmatch
import json
import math
import re
from collections.abc import Sequence
from typing import Any

import click

from rawconv.cli import common, conv_report
from rawconv.cli.conv_options import ConvCommand, options
from rawconv.errors import ArgumentError, CompileError, Error, OutOfMemoryError, ProblemError, VerificationError
from rawconv.numerics.types import type_name
from rawconv.problems import calls, fields
from rawconv.problems.notations import reading, rows
from rawconv.problems.notations.entries import Entry

_SETTINGS = ("x", "w", "y", "seed", "verify", "verify_all", "repeats", "tune", "algorithm", "config", "save", "force")
_EPILOG = """\b
Examples:
  rawconv conv                                  a small example
  rawconv conv core42 --dtype fp16 --layout nhwc
  rawconv conv -n 8 -c 64 -k 64 --size 56x56 --filter 3 --padding 1
  rawconv conv networks24 --dtype bf16 --direction all
  rawconv conv MIOpenDriver convfp16 -n 8 -c 64 -k 64 -H 56 -W 56 -F 1
  rawconv conv --op gemm -m 512 -n 256 -k 128 --trans-b
"""


@click.command(cls=ConvCommand, epilog=_EPILOG)
@click.argument("sources", metavar="[PROBLEM]...", nargs=-1)
@options
@click.pass_context
def command(
    ctx: click.Context,
    /,
    sources: tuple[str, ...],
    only: tuple[str, ...],
    data: str | None,
    list_kernels: bool | None,
    dry_run: bool | None,
    device: str | None,
    as_json: bool,
    **given: Any,
) -> None:
    """Run, verify and time convolutions.

    A PROBLEM is a suite (core42, networks24, awkward10), a JSON or CSV list, a MIOpen log, - for standard input, a
    MIOpenDriver line, or Composable Kernel's arguments. Flags replace the fields of every problem.
    """
    given = {name: value for name, value in given.items() if value is not None}
    settings = _settings({name: given.pop(name) for name in _SETTINGS if name in given}, data)
    overrides = {name: rows.value_of(name, value) for name, value in given.items()}
    if not sources:
        overrides = _fields_from_files(settings, overrides) | overrides
    found = reading.read(sources, overrides)
    for note in found.notes:
        common.note(note)
    entries = _selected(found.entries, only)
    _note_unread_files(settings, entries)
    if dry_run:
        conv_report.print_problems(entries, as_json)
    elif list_kernels:
        conv_report.print_kernels(entries, device, settings.get("algorithm"), as_json)
    else:
        ctx.exit(_run(entries, device, settings, as_json))


def _settings(settings: dict[str, Any], data: str | None) -> dict[str, Any]:
    if data is not None:
        from rawconv.reference.data import KINDS

        settings = dict.fromkeys("xwy", fields.choice("--data", data, KINDS)) | settings
    if "config" in settings:
        try:
            settings["config"] = json.loads(settings["config"])
        except (ValueError, RecursionError) as error:
            raise ArgumentError(f'--config must be JSON, such as {{"family": "portable_igemm"}}: {error}') from None
    return settings


def _fields_from_files(settings: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """With x and w both from files, their shapes and type give the problem."""
    if not all(str(settings.get(name)).endswith(".npy") for name in "xw"):
        return {}
    from rawconv.ops.trial import open_array

    x, w = (open_array(settings[name]) for name in "xw")
    stored = type_name(x.dtype)
    types = {"dtype": stored if stored in fields.INPUT_TYPES else "fp32"}
    op = overrides.get("op", "conv")
    if op == "gemm":
        product = calls.gemm_problem(x.shape, w.shape, "trans_a" in overrides, "trans_b" in overrides)
        return types | {name: getattr(product, name) for name in "mnk"}
    if op == "shift":
        still = [0] * math.prod(x.shape[:1])
        shift = calls.shift_problem(x.shape, w.shape, still, still)
        return types | {name: getattr(shift, name) for name in ("n", "c", "k", "size")}
    shaping = {name: overrides[name] for name in ("groups", "layout", "vector", "filter_layout") if name in overrides}
    conv = calls.conv_problem(x.shape, w.shape, padding="same", dtype="int8", **shaping)
    return types | {name: getattr(conv, name) for name in ("n", "c", "k", "size", "filter")}


def _note_unread_files(settings: dict[str, Any], entries: Sequence[Entry]) -> None:
    for name in "xwy":
        if str(settings.get(name)).endswith(".npy") and all(entry.problem.written == name for entry in entries):
            common.note(f"the values of --{name} are not used: {name} is what this direction writes")


def _selected(entries: list[Entry], patterns: Sequence[str]) -> list[Entry]:
    if not patterns:
        return entries
    kept = [
        entry for entry in entries if any(fnmatch.fnmatch(entry.name, text) or text in entry.name for text in patterns)
    ]
    if not kept:
        raise ProblemError(f"--only {' '.join(patterns)} matches none of {len(entries)} problems; --dry-run lists them")
    return kept


def _run(entries: list[Entry], device_name: str | None, given: dict[str, Any], as_json: bool) -> int:
    from rawconv.ops import trial
    from rawconv.runtime.device import Device

    device = Device(device_name)
    report = conv_report.Report(device.info, entries, as_json)
    if len(entries) > 1 and not device.info.emulated:
        with common.progress(len(entries)) as start:
            for problem in trial.load_ahead([entry.problem for entry in entries], device, trial.Settings(**given)):
                start(f"loading kernels: {problem.label}")
    status = 0
    try:
        with common.progress(len(entries)) as start:
            for number, entry in enumerate(entries, 1):
                start(entry.name)
                settings = trial.Settings(**(dict(entry.settings) | given))
                if settings.save is not None and len(entries) > 1:
                    folder = f"{number:02}_" + re.sub(r"[^\w.+-]", "_", entry.name, flags=re.ASCII)[:100]
                    settings = dataclasses.replace(settings, save=settings.save / folder)
                try:
                    result = trial.run(entry.problem, device, settings)
                except (ProblemError, ArgumentError, CompileError, OutOfMemoryError, VerificationError) as error:
                    report.add_refusal(entry, error)  # these leave the device fit for the next problem
                    status = max(status, error.exit_code)
                except Error as error:
                    report.add_refusal(entry, error)
                    return error.exit_code
                else:
                    report.add(entry, result)
                    status = max(status, VerificationError.exit_code if result.passed is False else 0)
    finally:
        report.finish()
    return status
