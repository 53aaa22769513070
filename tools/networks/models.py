"""The networks, with random weights: torchvision's, a latent diffusion decoder and a 3D U-Net."""

import itertools

import torch
from torch import nn


def build(name: str) -> nn.Module:
    if own := {"decoder": decoder, "UNet3d": UNet3d, "tiny": tiny}.get(name):
        return own()
    import torchvision

    return getattr(torchvision.models, name)()


def tiny() -> nn.Module:
    return nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU())


class _ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.first = nn.Sequential(nn.GroupNorm(32, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1))
        self.second = nn.Sequential(nn.GroupNorm(32, outputs), nn.SiLU(), nn.Conv2d(outputs, outputs, 3, padding=1))
        self.skip = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.skip(x) + self.second(self.first(x))


class _Attention(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(32, channels)
        self.mix, self.out = nn.Linear(channels, 3 * channels), nn.Linear(channels, channels)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.mix(self.norm(x).flatten(2).mT)[:, None].chunk(3, -1)
        attended = nn.functional.scaled_dot_product_attention(query, key, value)[:, 0]
        return x + self.out(attended).mT.reshape(x.shape)


def decoder() -> nn.Module:
    """The shape of Stable Diffusion's autoencoder: four latent channels to an image eight times as wide."""
    layers = [nn.Conv2d(4, 4, 1), nn.Conv2d(4, 512, 3, padding=1)]
    layers += [_ResidualBlock(512, 512), _Attention(512), _ResidualBlock(512, 512)]
    for inputs, outputs in itertools.pairwise((512, 512, 512, 256, 128)):
        layers += [_ResidualBlock(inputs, outputs), _ResidualBlock(outputs, outputs), _ResidualBlock(outputs, outputs)]
        if outputs > 128:
            layers += [nn.Upsample(scale_factor=2), nn.Conv2d(outputs, outputs, 3, padding=1)]
    return nn.Sequential(*layers, nn.GroupNorm(32, 128), nn.SiLU(), nn.Conv2d(128, 3, 3, padding=1))


def _twice(inputs: int, outputs: int) -> nn.Module:
    def once(channels: int) -> tuple[nn.Module, ...]:
        return nn.Conv3d(channels, outputs, 3, padding=1, bias=False), nn.BatchNorm3d(outputs), nn.ReLU(inplace=True)

    return nn.Sequential(*once(inputs), *once(outputs))


class UNet3d(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256)) -> None:
        super().__init__()
        self.down = nn.ModuleList(itertools.starmap(_twice, itertools.pairwise((4, *widths))))
        self.up = nn.ModuleList(nn.ConvTranspose3d(*pair, 2, 2) for pair in itertools.pairwise(widths[::-1]))
        self.merge = nn.ModuleList(_twice(2 * width, width) for width in widths[-2::-1])
        self.classes = nn.Conv3d(widths[0], 3, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = []
        for down in self.down:
            x = down(nn.functional.max_pool3d(x, 2) if skips else x)
            skips.append(x)
        for up, merge, skip in zip(self.up, self.merge, skips[-2::-1], strict=True):
            x = merge(torch.cat([up(x), skip], 1))
        return self.classes(x)
