"""Time the planning of layers at new sizes of image: choosing the kernels and working out their launches."""

import argparse
import statistics
import time

import rawconv as rc
from rawconv.ops import planner
from rawconv.problems.conv import DIRECTIONS, LAYOUTS

BATCH = 64
FIRST_SIDE = 224
NEW_SIDES = (256, 192, 288, 320, 160)
STALL_MS = 100
# c, k, the side in an image of FIRST_SIDE, filter, stride, groups: from ResNet-50, MobileNetV3 and ConvNeXt-T.
LAYERS = (
    (3, 64, 224, 7, 2, 1),
    (64, 64, 56, 1, 1, 1),
    (64, 64, 56, 3, 1, 1),
    (64, 256, 56, 1, 1, 1),
    (128, 128, 56, 3, 2, 1),
    (512, 128, 28, 1, 1, 1),
    (256, 256, 14, 3, 1, 1),
    (256, 1024, 14, 1, 1, 1),
    (512, 512, 7, 3, 1, 1),
    (72, 72, 56, 3, 1, 72),
    (24, 72, 56, 1, 1, 1),
    (384, 384, 14, 7, 1, 384),
)


def planning_ms(device: rc.Device, layer: tuple[int, ...], image_side: int, layout: str, direction: str) -> float:
    c, k, side, taps, stride, groups = layer
    size, filters, steps, padding = (
        (value,) * 2 for value in (side * image_side // FIRST_SIDE, taps, stride, taps // 2)
    )
    problem = rc.ConvProblem(
        BATCH, c, k, size, filters, steps, pad_left=padding, groups=groups, layout=layout, direction=direction
    )
    start = time.perf_counter()
    planner.load(problem, device)
    return (time.perf_counter() - start) * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directions", nargs="*", metavar="DIRECTION", default=DIRECTIONS)
    device = rc.Device()
    print(f"Milliseconds on {device.info.name}; a layer's time at a new size is the median of {len(NEW_SIDES)}")
    for direction in parser.parse_args().directions:
        for layout in LAYOUTS:
            first = [planning_ms(device, layer, FIRST_SIDE, layout, direction) for layer in LAYERS]
            later = [[planning_ms(device, layer, side, layout, direction) for side in NEW_SIDES] for layer in LAYERS]
            typical = list(map(statistics.median, later))
            stalls = sum(ms > STALL_MS for times in later for ms in times)
            print(
                f"{direction} {layout}: first met, median {statistics.median(first):.0f}; new size, median "
                f"{statistics.median(typical):.2f}, slowest layer {max(typical):.1f}; {stalls} of "
                f"{len(LAYERS) * len(NEW_SIDES)} over {STALL_MS}",
                flush=True,
            )


if __name__ == "__main__":
    main()
