"""Time whole networks on PyTorch's own kernels and after `rawconv.torch.switch`. Needs a GPU and torchvision."""

import argparse
import itertools
import json
import os
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Row = dict[str, Any]

MODES = {
    "eager": "Eager inference, fp16",
    "graph": "The same as CUDA graphs",
    "compile": "torch.compile on both sides",
    "train": "A training step, bf16 autocast",
    "first": "A first pass at a new image size",
    "fold": "Eager inference with fold=True",
}
LAYOUTS = ("nhwc", "nchw")


def ratio(row: Row) -> float:
    return row["stock_ms"] / row["ours_ms"]


def describe(row: Row) -> str:
    times = f"{row['stock_ms']:9.3f} ms {row['ours_ms']:9.3f} ms {ratio(row):6.2f}"
    notes = ["  errors against fp32: {:.1e}, ours {:.1e}".format(*row["errors"])] if "errors" in row else []
    notes += [f"\n    handed back to PyTorch, {count} time(s): {op}" for op, count in row["handed_back"].items()]
    return f"{row['mode']:8}{row['network']:16}{row['layout']:5}{times}{''.join(notes)}"


def summary(rows: list[Row]) -> Iterator[str]:
    yield "| PyTorch's time over ours | Cases | Geometric mean | Worst | Convolutions handed back |"
    yield "|---|---|---|---|---|"
    for mode, title in MODES.items():
        if chosen := [row for row in rows if row["mode"] == mode]:
            mean, worst = statistics.geometric_mean(map(ratio, chosen)), min(chosen, key=ratio)
            back = sum(sum(row["handed_back"].values()) for row in chosen)
            where = f"{worst['network']}, {worst['layout']}"
            yield f"| {title} | {len(chosen)} | {mean:.2f} | {ratio(worst):.2f} ({where}) | {back} |"


def main() -> None:
    with tempfile.TemporaryDirectory() as cache:
        os.environ["RAWCONV_CACHE"] = cache  # so that no earlier run has compiled for a new size
        import torch

        from tools.networks import cases
        from tools.networks.models import NETWORKS

        parser = argparse.ArgumentParser(description=__doc__)
        parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
        parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
        parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=LAYOUTS)
        parser.add_argument("--seconds", type=float, default=1.0, help="of timing for each case")
        parser.add_argument("--json", type=Path, help="write every row here")
        options = parser.parse_args()
        if not torch.cuda.is_available():
            sys.exit("this PyTorch finds no GPU")
        print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}")
        rows = []
        for case in itertools.product(options.modes, options.networks, options.layouts):
            torch.compiler.reset()
            rows.append(cases.row(cases.prepare(cases.Case(*case)), options.seconds))
            print(describe(rows[-1]), flush=True)
    print("", *summary(rows), sep="\n")
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1), encoding="utf-8")


if __name__ == "__main__":
    main()
