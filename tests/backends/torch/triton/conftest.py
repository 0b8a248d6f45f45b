"""These tests run on a GPU if there is one, and otherwise in Triton's interpreter."""

import numpy as np
import pytest
import torch
import triton.language as tl
from triton.runtime import interpreter


@pytest.fixture
def gpu_rounding(monkeypatch):
    """The interpreter cuts fp32 off to make bf16, where a GPU rounds to the nearest."""

    def convert(values, source, target, _):
        assert {source, target} == {tl.float32, tl.bfloat16}
        tensor = torch.from_numpy(np.array(values))
        return (
            tensor.bfloat16().view(torch.uint16) if source == tl.float32 else tensor.view(torch.bfloat16).float()
        ).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", convert)


@pytest.fixture
def no_trial(monkeypatch):
    """It takes the interpreter longer than most tests do."""
    monkeypatch.setattr("relax.backends.torch.triton.trial.find_fault", lambda *_: None)
