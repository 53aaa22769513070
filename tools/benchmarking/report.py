"""The generated parts of docs/performance.md, its rows and its chart."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from rawconv import storage
from tools.benchmarking.cases import GROUPS

Row = dict[str, Any]

SIDES = ("tuned", "untuned", "prebuilt", "cudnn")
_CHARTED = ("core42/fp16/nhwc", "core42/fp16/nchw", "networks24/fp16/nhwc", "networks24/fp16/nchw")
_OURS, _THEIRS = "#1f6feb", "#8c959f"


def _table(header: Sequence[str], lines: Iterable[Sequence[object]]) -> str:
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in (header, ["---"] * len(header), *lines))


def _of(rows: Sequence[Row], group: str) -> list[Row]:
    return [row for row in rows if row["group"] == group]


def _gain(row: Row, side: str = "tuned") -> float:
    return float(row["cudnn"]["us"] / row[side]["us"])


def _summary_line(rows: Sequence[Row], group: str) -> list[object]:
    means = [f"{geometric_mean(_gain(row, side) for row in rows):.2f}" for side in SIDES[:3]]
    floors = [f"{geometric_mean(row[side]['us'] / row['floor_us'] for row in rows):.2f}" for side in ("tuned", "cudnn")]
    losses = sum(_gain(row) < 1 for row in rows)
    return [group.replace("/", " "), *means, f"{min(map(_gain, rows)):.2f}", f"{losses} of {len(rows)}", *floors]


def summary(rows: Sequence[Row]) -> str:
    header = [
        "Problems",
        "Tuned",
        "Untuned",
        "Prebuilt only",
        "Worst, tuned",
        "Losses",
        "Ours / floor",
        "cuDNN / floor",
    ]
    compared = {group: [row for row in _of(rows, group) if "cudnn" in row] for group in GROUPS}
    parts = [_table(header, (_summary_line(own, group) for group, own in compared.items() if own))]
    half = {row["name"]: row["tuned"]["us"] for row in _of(rows, "core42/fp16/nhwc")}
    if gains := [
        half[row["name"]] / row["tuned"]["us"] for row in _of(rows, "core42/int8/nhwc") if row["name"] in half
    ]:
        parts.append(f"int8 to int8 in NHWC is {geometric_mean(gains):.2f} times as fast as our own fp16 on core42.")
    for layout in ("nhwc", "nchw"):
        if errors := [row["tuned"]["error"] / row["cudnn"]["error"] for row in _of(rows, f"core42/fp32/{layout}")]:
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


def _every_problem(rows: Sequence[Row]) -> str:
    table = io.StringIO()
    writer = csv.writer(table, lineterminator="\n")
    writer.writerow(
        ["suite", "type", "layout", "problem", *(f"{side}_us" for side in SIDES), "floor_us", "tuned_kernel"]
    )
    for group in GROUPS:
        for row in _of(rows, group):
            times = [f"{row[side]['us']:.1f}" if side in row else "" for side in SIDES]
            writer.writerow([*group.split("/"), row["name"], *times, f"{row['floor_us']:.1f}", row["tuned"]["kernel"]])
    return table.getvalue()


def _chart(rows: Sequence[Row]) -> bytes:
    import matplotlib

    matplotlib.use("agg")
    from matplotlib import pyplot

    figure, panels = pyplot.subplots(2, 2, figsize=(11, 6), sharey=True, layout="constrained")
    for panel, group in zip(panels.flat, _CHARTED, strict=True):
        own = sorted(
            (row for row in _of(rows, group) if "cudnn" in row), key=lambda row: row["cudnn"]["us"] / row["floor_us"]
        )
        ours, theirs = ([row[side]["us"] / row["floor_us"] for row in own] for side in ("tuned", "cudnn"))
        panel.vlines(range(len(own)), ours, theirs, color=_THEIRS, linewidth=0.7)
        panel.plot(theirs, "o", color=_THEIRS, markersize=4, label="cuDNN")
        panel.plot(ours, "o", color=_OURS, markersize=4, label="rawconv, tuned")
        panel.axhline(1, color="black", linewidth=0.8, label="hardware floor")
        panel.set_title(f"{group.replace('/', ' ')}: {geometric_mean(map(_gain, own)):.2f} times as fast", fontsize=10)
        panel.set_yscale("log", base=2)
        panel.yaxis.set_major_formatter("{x:g}x")
        panel.set_xticks([])
        panel.spines[["top", "right"]].set_visible(False)
    panels[0, 0].legend(frameon=False)
    figure.supylabel("time over the floor (lower is better)", fontsize=10)
    figure.supxlabel(f"one column a problem; {own[0]['machine']}", fontsize=9)
    figure.savefig(picture := io.BytesIO(), format="png", dpi=100)
    return picture.getvalue()


def write(rows: Sequence[Row], docs: Path) -> None:
    """The page keeps all but what stands between its `<!-- summary -->` marks."""
    before, _, after = re.split("<!-- /?summary -->", (docs / "performance.md").read_text(encoding="utf-8"))
    machines = "; ".join(sorted({row["machine"] for row in rows if "machine" in row}))
    page = f"{before}<!-- summary -->\nMeasured on: {machines}.\n\n{summary(rows)}\n<!-- /summary -->{after}"
    storage.write_atomically(docs / "performance.md", page.encode())
    storage.write_atomically(docs / "performance.csv", _every_problem(rows).encode())
    storage.write_atomically(docs / "performance.png", _chart(rows))
