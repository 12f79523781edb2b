import pytest


@pytest.fixture
def torch():
    import torch

    return torch


@pytest.fixture
def gpu(torch):
    if not torch.cuda.is_available():
        pytest.skip("There is no GPU.")


@pytest.fixture
def device(request, monkeypatch):
    """Which the scripts take too."""
    if request.config.getoption("--on-cpus"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        monkeypatch.setenv("DEVICE", "cpu")
        return "cpu"
    request.getfixturevalue("gpu")
    monkeypatch.setenv("DEVICE", "cuda")
    return "cuda"


@pytest.fixture
def one(device):
    """The resources of an arm."""
    return {"gpus": int(device == "cuda")}
