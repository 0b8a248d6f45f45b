"""Servers that never come up."""

import re
import shutil
from pathlib import Path

import psutil
import pytest
import torch

from relax.backends.sglang.engine import SGLangEngine
from relax.errors import RelaxError, UsageError
from tests.backends.sglang.helpers import require_sglang, settings_for

pytestmark = pytest.mark.cluster


@pytest.fixture(autouse=True)
def leaves_no_process():
    require_sglang()
    before = set(psutil.Process().children())
    yield
    assert set(psutil.Process().children()) <= before


def test_a_death_gives_the_servers_last_lines_and_its_log_holds_no_key(tiny_model, tmp_path, capfd):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    Path(model, "model.safetensors").write_bytes(b"not the weights")
    with pytest.raises(RelaxError, match=r"(?s)died while starting .* Its last lines:.*SafetensorError"):
        SGLangEngine(settings_for(str(model), sglang_args={"log-level": ["info"]}), 0)
    assert set(re.findall(r"(?<!admin_)api_key'?[=:] ?'([^']*)'", capfd.readouterr().err)) == {"[key]"}


def test_a_crash_in_a_forward_pass_gives_its_own_exception(tiny_model, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "0")
    monkeypatch.setenv("CXX", "/no/compiler")
    with pytest.raises(RelaxError, match=r"(?s)died while starting .* Its last lines:.*InvalidCxxCompiler"):
        SGLangEngine(settings_for(tiny_model), 2)


def test_a_flag_that_the_server_lacks_is_bad_usage(tiny_model):
    with pytest.raises(UsageError, match=r"^SGLang refused a --sglang-\* flag: unrecognized arguments: --mem-frak 1$"):
        SGLangEngine(settings_for(tiny_model, sglang_args={"mem-frak": ["1"]}), 0)


def test_a_slow_start_meets_its_deadline(tiny_model):
    with pytest.raises(RelaxError, match=r"not ready within --sglang-start-timeout 0\.5"):
        SGLangEngine(settings_for(tiny_model, sglang_start_timeout=0.5), 0)
