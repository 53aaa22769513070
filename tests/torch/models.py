"""Small models that several tests use."""

import torch
from torch import nn

from rawconv.runtime.launching import observers


class Block(nn.Module):
    """As torchvision writes a residual block."""

    def __init__(self, channels):
        super().__init__()
        self.conv1, self.conv2 = (
            nn.Conv2d(channels, channels, 3, padding=1),
            nn.Conv2d(channels, channels, 1, bias=False),
        )
        self.norm1, self.norm2, self.relu = nn.BatchNorm2d(channels), nn.BatchNorm2d(channels), nn.ReLU(inplace=True)

    def forward(self, x):
        out = self.norm2(self.conv2(self.relu(self.norm1(self.conv1(x)))))
        out += x
        return self.relu(out)


def launches(function, *args):
    """The result, and how many kernels of ours gave it."""
    seen = []
    with observers.observing(seen.append):
        return function(*args), len(seen)


def pytorchs_ops(function, *args):
    """The names of the ops that compute, of those that PyTorch ran."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function(*args)
    names = {event.name.removeprefix("aten::") for event in profile.events() if event.name.startswith("aten::")}
    return names - {"empty_strided", "empty", "detach", "_lazy_clone"}


@torch.no_grad()
def randomised(model):
    """A new batch norm does almost nothing, which would hide a wrong fold."""
    for layer in model.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
                tensor.uniform_(0.5, 1.5)
    return model
