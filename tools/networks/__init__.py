"""Whole networks, before and after `rawconv.torch.switch`: `python -m tools.networks`."""
