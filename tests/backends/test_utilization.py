import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from relax.backends import utilization
from relax.doctor.report.page import render
from relax.record import Run
from relax.sample import Trajectory
from tests.backends.torch.helpers import make_trainer, stock_model
from tests.runs import Trained, write_rows


def test_the_count_agrees_with_torchs_and_takes_a_shared_prompt_once(tiny_model):
    model, tokens = stock_model(tiny_model), np.arange(41)
    with FlopCounterMode(display=False) as counter:
        model(torch.tensor(tokens[None, :40]), logits_to_keep=10)
    # torch counts the masked half of attention too: 2 layers, 64 wide, two products.
    expected = counter.get_total_flops() - 2 * 64 * 4 * (40 * 39 // 2)
    meter = utilization.Metered(make_trainer(tiny_model), model.config, scores=False, frozen_weights=False)
    meter.log_probs([Trajectory(tokens, np.arange(31, 41))])
    assert meter.flops == pytest.approx(expected, rel=1e-3)
    meter.log_probs([Trajectory(tokens, np.arange(31, 41)), Trajectory(np.append(tokens[:30], 0), np.array([30]))])
    assert meter.flops == pytest.approx(2 * expected, rel=1e-2)


@pytest.mark.parametrize(
    ("name", "teraflops"),
    [("NVIDIA H100 80GB HBM3", 989), ("NVIDIA H100 PCIe", 756), ("NVIDIA A100-SXM4-80GB", 312), ("NVIDIA GB200", 2500)],
)
def test_a_card_is_known_by_the_name_that_its_driver_gives(monkeypatch, name, teraflops):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: name)
    assert utilization.peak_flops.__wrapped__("cuda:0", "bfloat16") == teraflops * 1e12


def test_a_step_records_tokens_a_second_and_mfu_and_the_report_draws_them(tiny_model, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "a"}] * 8)
    run = Trained(
        lambda sample: sample.index % 2,
        hf_checkpoint=tiny_model,
        prompt_data=rows,
        num_rollout=2,
        run_dir=str(tmp_path / "run"),
    )
    for step in run.steps:
        assert step["tokens_per_s"] == pytest.approx(64 * step["completion_len_mean"] / step["step_time_s"])
        assert step["mfu"] > 0
    page = render(Run.open(tmp_path / "run"))
    timing = page.partition('<section id="time">')[2].partition("</section>")[0]
    assert "tokens_per_s" in timing and "mfu" in timing
