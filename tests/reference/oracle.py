"""PyTorch's gradients of a convolution, in float64, for a problem's arrays in any of its layouts."""

import numpy as np
import torch
from torch.nn import functional


def torch_gradients(problem, arrays, device="cpu"):
    """The sums that the problem's outputs hold, by name, before any epilogue."""

    def to_torch(name, array):
        tensor = torch.from_numpy(array.astype(np.float64)).to(device)
        if name == "w" and problem.filter_layout:
            return tensor.movedim(-1, 0)
        return tensor.movedim(-1, 1) if problem.layout == "nhwc" else tensor

    def from_torch(name, tensor):
        if name == "w" and problem.filter_layout:
            tensor = tensor.movedim(0, -1)
        elif name != "bias" and problem.layout == "nhwc":
            tensor = tensor.movedim(1, -1)
        return tensor.cpu().numpy()

    x, w, y = (to_torch(each.name, arrays.get(each.name, np.zeros(each.shape))) for each in problem.operands[:3])
    bias = torch.zeros(problem.k, dtype=torch.float64, device=device)
    leaves = {"x": x, "w": w, "bias": bias}
    wanted = {output.name: leaves[output.name].requires_grad_() for output in problem.outputs}
    sides = [pad for pair in zip(problem.pad_left[::-1], problem.pad_right[::-1], strict=True) for pad in pair]
    convolve = getattr(functional, f"conv{problem.dims}d")
    forward = convolve(functional.pad(x, sides), w, bias, problem.stride, 0, problem.dilation, problem.groups)
    found = torch.autograd.grad(forward, list(wanted.values()), y)
    return {name: from_torch(name, tensor) for name, tensor in zip(wanted, found, strict=True)}
