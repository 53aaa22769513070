"""The generated parts of docs/performance.md, its rows and its charts."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from itertools import compress
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from rawconv import storage
from tools.benchmarking.cases import FORWARD_GROUPS, GRADIENT_GROUPS, REPORTED_GROUPS

Row = dict[str, Any]

SIDES = ("tuned", "untuned", "prebuilt", "cudnn")
_CHARTED = tuple(group for group in FORWARD_GROUPS if "fp16" in group)
_COLUMNS = [
    "suite",
    "type",
    "layout",
    "direction",
    "problem",
    *(f"{side}_us" for side in SIDES),
    "floor_us",
    "kernel",
]
_OURS, _THEIRS = "#1f6feb", "#8c959f"


def _table(header: Sequence[str], lines: Iterable[Sequence[object]]) -> str:
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in (header, ["---"] * len(header), *lines))


def _of(rows: Sequence[Row], group: str) -> list[Row]:
    return [row for row in rows if row["group"] == group]


def _best(row: Row) -> Row:
    return row.get("tuned") or row["untuned"]


def _gain(row: Row, side: str = "untuned") -> float:
    return float(row["cudnn"]["us"] / row[side]["us"])


def _summary_line(rows: Sequence[Row], group: str) -> list[object]:
    means = [
        f"{geometric_mean(_gain(row, side) for row in rows):.2f}" if all(side in row for row in rows) else ""
        for side in ("untuned", "tuned", "prebuilt")
    ]
    floors = [
        f"{geometric_mean(row[side]['us'] / row['floor_us'] for row in rows):.2f}" for side in ("untuned", "cudnn")
    ]
    losses = sum(_gain(row) < 1 for row in rows)
    return [group.replace("/", " "), *means, f"{min(map(_gain, rows)):.2f}", f"{losses} of {len(rows)}", *floors]


def table(rows: Sequence[Row], groups: Sequence[str]) -> str:
    header = ["Problems", "Untuned", "Tuned", "Prebuilt only", "Worst", "Losses", "Ours / floor", "cuDNN / floor"]
    compared = {group: [row for row in _of(rows, group) if "cudnn" in row] for group in groups}
    lines = [_summary_line(own, group) for group, own in compared.items() if own]
    filled = [any(line[column] for line in lines) for column in range(len(header))]
    return _table(list(compress(header, filled)), (list(compress(line, filled)) for line in lines))


def _other_figures(rows: Sequence[Row]) -> str:
    parts = []
    half = {row["name"]: row["untuned"]["us"] for row in _of(rows, "core42/fp16/nhwc")}
    if gains := [
        half[row["name"]] / row["untuned"]["us"] for row in _of(rows, "core42/int8/nhwc") if row["name"] in half
    ]:
        parts.append(f"int8 to int8 in NHWC is {geometric_mean(gains):.2f} times as fast as our own fp16 on core42.")
    for layout in ("nhwc", "nchw"):
        if errors := [row["untuned"]["error"] / row["cudnn"]["error"] for row in _of(rows, f"core42/fp32/{layout}")]:
            parts.append(
                f"In fp32 {layout.upper()} our error against float64 is {geometric_mean(errors):.2f} times cuDNN's "
                f"in the mean, and {max(errors):.2f} at most."
            )
    for row in _of(rows, "shift"):
        parts.append(
            f"Shift convolution (C = K = 1024, 32 x 32, batch 32, shifts of -1 to 1, fp16) takes {row['us']:.1f} µs: "
            f"{row['us'] / row['cublas_us']:.2f} times cuBLAS's {row['cublas_us']:.1f} µs for the unshifted product."
        )
    return "\n\n".join(parts)


def _as_csv(rows: Sequence[Row]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(_COLUMNS)
    for group in REPORTED_GROUPS:
        for row in _of(rows, group):
            times = [f"{row[side]['us']:.2f}" if side in row else "" for side in SIDES]
            parts = [*group.split("/"), "forward"][:4]
            writer.writerow([*parts, row["name"], *times, f"{row['floor_us']:.2f}", _best(row)["kernel"]])
    return text.getvalue()


def _from_csv(text: str) -> list[Row]:
    rows = []
    for line in csv.DictReader(io.StringIO(text)):
        group = "/".join(line[column] for column in _COLUMNS[:4]).removesuffix("/forward")
        row: Row = {side: {"us": float(line[f"{side}_us"])} for side in SIDES if line[f"{side}_us"]}
        _best(row)["kernel"] = line["kernel"]
        rows.append(row | {"group": group, "name": line["problem"], "floor_us": float(line["floor_us"])})
    return rows


def with_kept_cudnn(rows: Sequence[Row], docs: Path) -> list[Row]:
    """A row that has no time of cuDNN's gets that of the CSV."""
    kept = _from_csv((docs / "performance.csv").read_text(encoding="utf-8"))
    peers = {(row["group"], row["name"]): {"cudnn": row["cudnn"]} for row in kept if "cudnn" in row}
    return [peers.get((row["group"], row["name"]), {}) | row for row in rows]


def _chart(rows: Sequence[Row], groups: Sequence[str], machine: str) -> bytes:
    import matplotlib

    matplotlib.use("agg")
    from matplotlib import pyplot

    figure, panels = pyplot.subplots(
        len(groups) // 2, 2, figsize=(11, 1.3 * len(groups)), sharey=True, layout="constrained"
    )
    for panel, group in zip(panels.flat, groups, strict=True):
        own = sorted(
            (row for row in _of(rows, group) if "cudnn" in row), key=lambda row: row["cudnn"]["us"] / row["floor_us"]
        )
        ours, theirs = ([row[side]["us"] / row["floor_us"] for row in own] for side in ("untuned", "cudnn"))
        panel.vlines(range(len(own)), ours, theirs, color=_THEIRS, linewidth=0.7)
        panel.plot(theirs, "o", color=_THEIRS, markersize=4, label="cuDNN")
        panel.plot(ours, "o", color=_OURS, markersize=4, label="rawconv, untuned")
        panel.axhline(1, color="black", linewidth=0.8, label="hardware floor")
        panel.set_title(f"{group.replace('/', ' ')}: {geometric_mean(map(_gain, own)):.2f} times as fast", fontsize=10)
        panel.set_yscale("log", base=2)
        panel.yaxis.set_major_formatter("{x:g}x")
        panel.set_xticks([])
        panel.spines[["top", "right"]].set_visible(False)
    panels[0, 0].legend(frameon=False)
    figure.supylabel("time over the floor (lower is better)", fontsize=10)
    figure.supxlabel(f"one column a problem; {machine}", fontsize=9)
    figure.savefig(picture := io.BytesIO(), format="png", dpi=100)
    return picture.getvalue()


def _replaced(page: str, mark: str, text: str) -> str:
    before, _, after = re.split(f"<!-- /?{mark} -->", page)
    return f"{before}<!-- {mark} -->\n{text}\n<!-- /{mark} -->{after}"


def write(measured: Sequence[Row], docs: Path) -> None:
    """Whole groups replace those of the CSV. The page keeps all but what stands between the marks of their tables."""
    fresh = {row["group"] for row in measured}
    kept = [
        row for row in _from_csv((docs / "performance.csv").read_text(encoding="utf-8")) if row["group"] not in fresh
    ]
    rows, page = [*kept, *measured], (docs / "performance.md").read_text(encoding="utf-8")
    machine = "; ".join(sorted({row["machine"] for row in measured if "machine" in row}))
    for mark, groups, charted, picture in (
        ("forward", FORWARD_GROUPS, _CHARTED, "performance.png"),
        ("gradients", GRADIENT_GROUPS, GRADIENT_GROUPS, "performance-gradients.png"),
    ):
        if fresh & set(groups):
            page = _replaced(page, mark, f"Measured on: {machine}.\n\n{table(rows, groups)}")
        if fresh & set(charted) and all(_of(rows, group) for group in charted):
            storage.write_atomically(docs / picture, _chart(rows, charted, machine))
    if fresh >= {*FORWARD_GROUPS, "shift"} and all("error" in row["cudnn"] for row in measured if "cudnn" in row):
        page = _replaced(page, "other", _other_figures(measured))
    storage.write_atomically(docs / "performance.md", page.encode())
    storage.write_atomically(docs / "performance.csv", _as_csv(rows).encode())
