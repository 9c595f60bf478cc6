import pytest
import torch

from rollick.training.builder import Builder
from rollout import worker


@pytest.fixture
def on_cpu(monkeypatch):
    """Workers take the CPU for a device, which the learner shares."""
    monkeypatch.setattr(worker, "acting_device", lambda *_: torch.device("cpu"))
    monkeypatch.setattr(Builder, "_shared_device", lambda _: "cpu")
