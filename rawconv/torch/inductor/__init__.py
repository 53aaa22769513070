"""What Inductor needs to treat our op as it treats PyTorch's convolution. All of it leans on private APIs."""
