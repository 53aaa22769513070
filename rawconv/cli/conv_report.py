"""What `rawconv conv` prints."""

import json
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rawconv.cli import common
from rawconv.drivers.backend import DeviceInfo
from rawconv.errors import Error
from rawconv.problems.notations.entries import Entry

if TYPE_CHECKING:
    from rawconv.ops.trial import Trial

_OPTIONS = ("bias", "scaled", "residual", "activation", "filter_layout", "input_op", "weight_op", "output_op")


def _record(entry: Entry) -> dict[str, Any]:
    return {"name": entry.name, "op": entry.problem.op, "problem": entry.problem.to_dict(), "count": entry.count}


def _kind(entry: Entry) -> str:
    """The type, layout and fused options, in a few words."""
    values = entry.problem.to_dict()
    words = [entry.problem.math + ("" if values["out_dtype"] == values["dtype"] else f">{values['out_dtype']}")]
    words += [values["direction"]] if "direction" in values else []
    if "layout" in values:
        words.append(values["layout"] + (f"{values['vector']}c" if values["vector"] > 1 else ""))
    words += [
        values[name] if name in ("activation", "filter_layout") else name for name in _OPTIONS if values.get(name)
    ]
    return " ".join(words)


def print_problems(entries: Sequence[Entry], as_json: bool) -> None:
    if as_json:
        common.print_json([_record(entry) | {"passed": None} for entry in entries])
        return
    rows = [
        (
            *(entry.name, entry.problem.label, _kind(entry), "x".join(map(str, entry.problem.output.shape))),
            *(f"{entry.problem.flop / 1e9:.4g}", common.byte_size(entry.problem.tensor_bytes), entry.count),
        )
        for entry in entries
    ]
    header = ("name", "shape", "type", "output", "GFLOP", "memory", "count")
    unnamed = all(entry.name == entry.problem.label for entry in entries)
    common.echo(common.table(header[unnamed:], [row[unnamed:] for row in rows], right=header[-3:]))


def print_kernels(entries: Sequence[Entry], device: str | None, algorithm: str | None, as_json: bool) -> None:
    from rawconv.ops.planner import choices

    keys = ("algorithm", "estimate_us", "prebuilt", "config")
    found = [choices(entry.problem, device, algorithm) for entry in entries]
    if as_json:
        kernels = [[{key: getattr(choice, key) for key in keys} for choice in listed] for listed in found]
        common.print_json(
            [_record(entry) | {"passed": None, "kernels": each} for entry, each in zip(entries, kernels, strict=True)]
        )
        return
    for entry, listed in zip(entries, found, strict=True):
        rows = [
            (
                choice.algorithm,
                f"{choice.estimate_us:.1f}",
                "yes" if choice.prebuilt else "no",
                json.dumps(choice.config),
            )
            for choice in listed
        ]
        common.echo(f"{common.safe(entry.name)} ({_kind(entry)})")
        common.echo(common.table(keys, rows, right=["estimate_us"]) + "\n")


def _duration(microseconds: float) -> str:
    if microseconds < 1e4:
        return f"{microseconds:.1f} us"
    return f"{microseconds / 1e3:.1f} ms" if microseconds < 1e6 else f"{microseconds / 1e6:.2f} s"


def _verdict(trial: "Trial") -> str:
    comparison = trial.comparison
    if comparison is None:
        return "not verified"
    outputs = math.prod(comparison.shape)
    checked = f"all {outputs:,}" if comparison.total == outputs else f"{comparison.total:,} of {outputs:,}"
    if not trial.passed:
        return f"FAILED ({comparison.count:,} wrong; {checked} checked)"
    return f"{'inconclusive' if comparison.inconclusive else 'passed'} ({checked} checked)"


class Report:
    """Rows are kept until the end, so that the columns line up; a failure's details are printed at once."""

    def __init__(self, info: DeviceInfo, entries: Sequence[Entry], as_json: bool) -> None:
        self._info, self._total, self._as_json = info, len(entries), as_json
        self._records: list[dict[str, Any]] = []
        self._rows: list[tuple[str, ...]] = []
        self._warnings: dict[str, str] = {}

    def add(self, entry: Entry, trial: "Trial") -> None:
        plan, comparison = trial.plan, trial.comparison
        self._records.append(
            _record(entry)
            | {"passed": trial.passed, "device": self._info.name, "emulated": self._info.emulated}
            | {"kernel": plan.kernel, "algorithm": plan.algorithm, "config": plan.config}
            | {"time_us": trial.microseconds, "tflops": trial.tflops, "gbps": trial.gbps, "warnings": trial.warnings}
            | {"comparison": None if comparison is None else comparison.to_json()}
        )
        if self._info.emulated:
            speed = (f"{_duration(trial.microseconds)} (emulated)", "-", "-")
        else:
            speed = (_duration(trial.microseconds), f"{trial.tflops:.1f}", f"{trial.gbps:.0f}")
        name = entry.name + (f" (x{entry.count})" if entry.count > 1 else "")
        self._rows.append((name, _kind(entry), plan.kernel, *speed, _verdict(trial)))
        for warning in trial.warnings:
            self._warnings.setdefault(warning.split()[0], f"{common.safe(entry.name)}: {warning}")
        if comparison is not None and not comparison.passed:
            common.note(f"{common.safe(entry.name)}: {comparison}")
        elif comparison is not None and comparison.inconclusive:
            common.note(
                f"{common.safe(entry.name)}: the error bound nears the signal; --data integers checks it exactly"
            )
        if trial.unwritten:
            common.note(f"{common.safe(entry.name)}: {trial.unwritten:,} outputs were never written")

    def add_refusal(self, entry: Entry, error: Error) -> None:
        self._records.append(_record(entry) | {"passed": False, "error": str(error)})
        common.explain(error, entry.name)

    def finish(self) -> None:
        if self._as_json:
            common.print_json(self._records)
        elif self._rows:
            header = ("problem", "type", "kernel", "time", "TFLOP/s", "GB/s", "verdict")
            common.echo(common.table(header, self._rows, right=header[3:6]))
        for warning in self._warnings.values():
            common.note(warning)
        if not self._rows:
            return
        verdicts = [record["passed"] for record in self._records if "error" not in record]
        counts = {
            "passed": verdicts.count(True),
            "failed": verdicts.count(False),
            "not verified": verdicts.count(None),
            "not run": self._total - len(verdicts),
        }
        summary = ", ".join(f"{count} {what}" for what, count in counts.items() if count)
        emulated = "; emulated, so the times say nothing of a GPU" if self._info.emulated else ""
        common.note(f"{summary} on {common.safe(self._info.name)}{emulated}")
