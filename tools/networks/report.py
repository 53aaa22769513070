"""The rows as text: a line for each, the table of all, and each network's figures."""

import statistics
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tools.networks.catalogue import LAYOUTS, Case

Row = dict[str, Any]


class Line(NamedTuple):
    title: str
    mean: tuple[float, ...]  # the targets: one for all cases, or one for each layout
    worst: float | None


NETWORK_LINES = {
    "eager": Line("Eager inference, fp16", (1.2,), 1.0),
    "graph": Line("The same as CUDA graphs", (1.35,), 1.0),
    "compile": Line("`torch.compile` on both sides", (1.15,), 1.0),
    "train": Line("A training step, bf16 autocast", (1.2,), 1.0),
    "first": Line("A first pass at a new image size", (0.7,), 0.5),
    "fold": Line("Eager inference with `fold=True`", (), None),
}
LAYER_LINES = {
    ("core42", "untuned"): Line("core42 fp16, untuned, NHWC / NCHW", (1.42, 2.25), 0.95),
    ("unseen", "untuned"): Line("Unseen layers, untuned", (1.7, 2.5), 0.95),
    ("unseen", "prebuilt"): Line("Unseen layers, with no NVRTC", (1.45, 2.1), 0.6),
}


def case_of(row: Row) -> Case:
    return Case(*(row[field] for field in Case._fields))


def ratio(row: Row) -> float:
    return row["stock_ms"] / row["ours_ms"]


def is_wrong(row: Row) -> bool:
    """Far further from fp32 than PyTorch's own result is, or not a number."""
    theirs, ours = row.get("errors", (0, 0))
    return not ours <= max(0.02, 3 * theirs)


def describe(row: Row) -> str:
    times = f"{row['stock_ms']:9.3f} ms {row['ours_ms']:9.3f} ms {ratio(row):6.2f}"
    notes = ["  errors against fp32: {:.1e}, ours {:.1e}".format(*row["errors"])] if "errors" in row else []
    notes += ["  WRONG"] * is_wrong(row)
    notes += [f"\n    handed back to PyTorch, {count} time(s): {op}" for op, count in row["handed_back"].items()]
    return f"{row['mode']:8}{row['network']:16}{row['layout']:5}{times}{''.join(notes)}"


def _cells(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def _line(line: Line, parts: Sequence[dict[str, float]], wanted: int, handed_back: object) -> str:
    """`parts` has the ratios, by name, behind each mean."""
    means = " / ".join(f"{statistics.geometric_mean(part.values()):.2f}" if part else "-" for part in parts)
    ratios = {name: value for part in parts for name, value in part.items()}
    worst = "{1:.2f} ({0})".format(*min(ratios.items(), key=lambda item: item[1])) if ratios else "-"
    targets = (" / ".join(map(str, line.mean)) or "-", line.worst or "-")
    return _cells(line.title, f"{len(ratios)} of {wanted}", means, targets[0], worst, targets[1], handed_back)


def table(rows: Sequence[Row], cases: Sequence[Case], layers: Sequence[Row], problems: dict[str, int]) -> Iterator[str]:
    """`layers` are the benchmark's rows, and `problems` says how many each of its groups should have."""
    yield _cells("PyTorch's time over ours", "Cases", "Geometric mean", "Target", "Worst", "Target", "Handed back")
    yield _cells(*["---"] * 7)
    for mode, line in NETWORK_LINES.items():
        if wanted := sum(case.mode == mode for case in cases):
            own = [row for row in rows if row["mode"] == mode]
            ratios = {f"{row['network']}, {row['layout']}": ratio(row) for row in own}
            yield _line(line, [ratios], wanted, sum(sum(row["handed_back"].values()) for row in own))
    for (suite, side), line in LAYER_LINES.items() if problems else ():
        groups = {f"{suite}/fp16/{layout}": layout for layout in LAYOUTS}
        parts = [
            {f"{row['name']}, {layout}": row["cudnn"]["us"] / row[side]["us"] for row in _compared(layers, group)}
            for group, layout in groups.items()
        ]
        yield _line(line, parts, sum(problems[group] for group in groups), "-")


def _compared(layers: Sequence[Row], group: str) -> list[Row]:
    return [row for row in layers if row["group"] == group and "cudnn" in row]


def by_network(rows: Sequence[Row], cases: Sequence[Case]) -> Iterator[str]:
    figures = {case_of(row): f"{ratio(row):.2f}" for row in rows}
    modes, networks, layouts = (list(dict.fromkeys(column)) for column in zip(*cases, strict=True))
    yield _cells(" / ".join(layouts).upper(), *modes)
    yield _cells(*["---"] * (1 + len(modes)))
    for network in networks:
        cells = [" / ".join(figures.get(Case(mode, network, layout), "-") for layout in layouts) for mode in modes]
        yield _cells(network, *cells)
