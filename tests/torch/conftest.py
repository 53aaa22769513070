import pytest


@pytest.fixture
def place(device, monkeypatch):
    torch = pytest.importorskip("torch")
    if not device.info.emulated and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no GPU")
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return "cpu" if device.info.emulated else "cuda"
