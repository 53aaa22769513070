"""What is measured. Nothing here imports PyTorch, so that the workers start at once."""

from typing import NamedTuple


class Network(NamedTuple):
    model: str  # a function in `models`, or else in torchvision
    shape: tuple[int, ...]
    step: int = 1  # image sizes are multiples of this


class Case(NamedTuple):
    mode: str
    network: str
    layout: str

    def __str__(self) -> str:
        return " ".join(self)


REPORTED = {
    "resnet50": Network("resnet50", (64, 3, 224, 224)),
    "resnet50_batch1": Network("resnet50", (1, 3, 224, 224)),
    "resnext50": Network("resnext50_32x4d", (64, 3, 224, 224)),
    "mobilenet_v3": Network("mobilenet_v3_large", (64, 3, 224, 224)),
    "efficientnet_b0": Network("efficientnet_b0", (64, 3, 224, 224)),
    "convnext_tiny": Network("convnext_tiny", (64, 3, 224, 224)),
    "vgg16": Network("vgg16", (64, 3, 224, 224)),
    "decoder": Network("decoder", (1, 4, 64, 64)),
    "unet3d": Network("UNet3d", (2, 4, 64, 64, 64), step=8),
}
TINY = "tiny"  # for trying the tool itself, which needs no GPU
NETWORKS = REPORTED | {TINY: Network("tiny", (2, 4, 4, 4))}
LAYOUTS = ("nhwc", "nchw")
# In the order of measuring. The slowest come last, so that a run that is cut short has the most rows.
MODES = ("eager", "graph", "fold", "train", "first", "compile")
LAYERS = "layers"
LAYER_GROUPS = tuple(f"{suite}/fp16/{layout}" for suite in ("core42", "unseen") for layout in LAYOUTS)
