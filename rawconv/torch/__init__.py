"""rawconv in PyTorch: a function, the op `torch.ops.rawconv.conv`, and a switch for a model's layers."""

from rawconv.torch.functional import conv
from rawconv.torch.layers import _layer_forward as _layer_forward  # the first release's pickles name it here
from rawconv.torch.layers import restore, switch

__all__ = ["conv", "restore", "switch"]
