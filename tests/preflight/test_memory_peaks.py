"""The trainers' estimates against the peak that torch's allocator reports."""

import pytest
import torch

from tests.preflight.peaks import QUICK, compare


@pytest.mark.parametrize("case", QUICK, ids=str)
def test_the_estimate_is_within_15_percent_of_the_measured_peak(case, tmp_path):
    measured, estimate, _ = compare(case, tmp_path)
    assert estimate.counted
    assert sum(estimate.state.values()) < 0.85 * measured  # So the weights alone would not pass.
    assert estimate.total == pytest.approx(measured, rel=0.15)


@pytest.mark.gpu
@pytest.mark.parametrize("case", QUICK, ids=str)
def test_the_same_on_gpus(case, tmp_path):
    if torch.cuda.device_count() < case.ranks:
        pytest.skip(f"needs {case.ranks} GPUs")
    measured, estimate, _ = compare(case, tmp_path, gpus=True)
    assert estimate.total == pytest.approx(measured, rel=0.15)
