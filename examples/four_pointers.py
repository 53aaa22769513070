"""Load a code object by path, pass its kernel a struct of four pointers, time it, and check every output.

On AMD the kernel lists only three pointers, as hand-written ones often do. The struct's fields are matched to them by
offset, and the spare one is left out with a warning.

    python examples/four_pointers.py [OBJECT]

OBJECT is four_pointers.cu built for your GPU: a .co on AMD, a .ptx or .cubin on NVIDIA.
Without it the script builds one.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

import rawconv as rc

KERNEL = "conv3x3_nchw_f16"
PROTOTYPE = """
    struct ConvArguments { const half* input; const half* weights; half* output; int* debug; };
    ConvArguments arguments
"""
N, C, K, H, W = 2, 16, 8, 14, 14
THREADS = 256
REPEATS = 3


def build(device: rc.Device, folder: Path) -> Path:
    (image,) = rc.compile(Path(__file__).with_suffix(".cu"), target=device).images
    path = folder / ("four_pointers.co" if image.format == "hsaco" else "four_pointers.ptx")
    path.write_bytes(image.data)
    return path


def run(device: rc.Device, path: Path) -> None:
    module = device.load(path)
    launch = module.kernel(KERNEL, PROTOTYPE).launcher((K, N), THREADS)

    rng = np.random.default_rng(0)
    x = rng.standard_normal((N, C, H, W)).astype("float16")
    w = rng.standard_normal((K, C, 3, 3)).astype("float16")
    y, debug = device.empty((N, K, H, W), "float16"), device.zeros((N, K, H, W), "int32")
    arguments = {"input": device.array(x), "weights": device.array(w), "output": y, "debug": debug}

    launch(arguments)  # the first launch also pays for loading the code
    start = device.event().record()
    for _ in range(REPEATS):
        launch(arguments)
    milliseconds = start.elapsed_ms(device.event().record()) / REPEATS

    rc.assert_close(y, rc.reference.conv(x, w, padding=1))
    print(f"the kernel lists {len(module.kernels[KERNEL].explicit)} pointers, and was given {len(arguments)}")
    print(f"{path.name} on {device.info.name}: {milliseconds:.3f} ms a launch")
    print(f"all {y.size} outputs match the reference")


def main() -> None:
    device = rc.Device()
    with tempfile.TemporaryDirectory() as folder:
        run(device, Path(sys.argv[1]) if len(sys.argv) > 1 else build(device, Path(folder)))


if __name__ == "__main__":
    main()
