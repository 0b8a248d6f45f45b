import re
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from pydantic import ValidationError
from transformers import AutoConfig

from relax.backends.sglang import command
from relax.backends.sglang.check import check_sglang
from relax.config.placement import PlacementSettings
from relax.config.sglang import SGLangSettings
from relax.errors import UsageError
from tests.backends.sglang.helpers import require_sglang, settings_for


def check(num_gpus=0, config=None, **overrides):
    return check_sglang(settings_for(**overrides), num_gpus, installed=False, config=config)


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("tp-size", "--rollout-num-gpus-per-engine"),
        ("tp", "--rollout-num-gpus-per-engine"),
        ("model_path", "--hf-checkpoint"),
        ("api-key", "a key of its own"),
        ("allow-auto-truncate", "shorter prompt"),
        ("quantization", "log-probs would differ"),
        ("dp-size", "needs --sglang-enable-dp-attention"),
    ],
)
def test_flags_that_are_ours_or_that_corrupt_training_are_refused(name, advice):
    with pytest.raises(UsageError, match=f"--sglang-{name.replace('_', '-')} .*{advice}") as refusal:
        check(sglang_args={name: ["secret"]})
    assert "secret" not in str(refusal.value)


def test_the_usual_flags_pass():
    flags = {"mem-fraction-static": ["0.7"], "enable-dp-attention": [], "dp-size": ["8"], "ep-size": ["8"]}
    assert check(8, sglang_args=flags) == "SGLang, 8 GPUs an engine"


def test_a_context_must_hold_a_response():
    with pytest.raises(UsageError, match=r"--sglang-context-length 512 .* --rollout-max-response-len 1024"):
        check(sglang_args={"context-length": ["512"]}, rollout_max_response_len=1024)


@pytest.mark.parametrize(
    ("model_type", "shape", "message"),
    [
        ("llama", {"num_attention_heads": 12, "num_key_value_heads": 3, "hidden_size": 96}, "would: 1, 3, 6, 12"),
        ("mixtral", {}, "experts of a mixtral model"),
        ("qwen3_moe", {"tie_word_embeddings": True}, "does not tie the embeddings"),
    ],
)
def test_models_that_the_engine_would_get_wrong_are_refused(model_type, shape, message):
    with pytest.raises(UsageError, match=message):
        check(2, AutoConfig.for_model(model_type, **shape))


def test_data_parallel_attention_needs_a_family_and_a_size_that_the_server_can_run():
    def with_groups(groups, ranks, model_type="qwen3"):
        config = AutoConfig.for_model(model_type, num_attention_heads=4, num_key_value_heads=2)
        return check(ranks, config, sglang_args={"enable-dp-attention": [], "dp-size": [str(groups)]})

    assert with_groups(2, 8) and with_groups(3, 6) and with_groups(1, 2, "llama")
    for ranks in (0, 3, 6):
        with pytest.raises(UsageError, match=r"in 2 groups for data-parallel attention.*would: 2, 4, 8\."):
            with_groups(2, ranks)
    for model_type in ("llama", "mistral", "qwen2"):
        with pytest.raises(UsageError, match=f"no data-parallel attention for a {model_type} model"):
            config = AutoConfig.for_model(model_type, sliding_window=None)
            check(2, config, sglang_args={"attn-dp-size": ["2"]})
    with pytest.raises(UsageError, match="--sglang-dp-size takes a positive number, but got 'two'"):
        with_groups("two", 2)


def test_a_missing_or_old_install_gives_the_command(tmp_path):
    venv.create(tmp_path, symlinks=True)
    settings = settings_for(sglang_python=str(tmp_path / "bin/python"))
    with pytest.raises(UsageError, match=r"lacks\. For the CPU, run scripts/setup-sglang-cpu\.sh"):
        check_sglang(settings, 0)
    with pytest.raises(UsageError, match=re.escape("pip install '.[sglang]'")):
        check_sglang(settings, 1)

    record = next(tmp_path.glob("lib/*/site-packages")) / "sglang-0.4.6.post5.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: sglang\nVersion: 0.4.6.post5\n")
    with pytest.raises(UsageError, match=r"has SGLang 0\.4\.6\.post5, but Relax needs 0\.5\.23"):
        check_sglang(settings, 1)
    with pytest.raises(UsageError, match="--sglang-python /no/python cannot be run: No such file"):
        check_sglang(settings_for(sglang_python="/no/python"), 0)


def test_the_check_is_light():
    program = "import sys, relax.backends.sglang.check; print({'torch', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


class Attaching(PlacementSettings, SGLangSettings):
    pass


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"sglang_urls": ["http://a:1", "b:30000"]}, "URL 2 of --sglang-urls is not of the form"),
        ({"sglang_urls": ["http://user:secret@a:1"]}, "belongs in the variable SGLANG_API_KEY"),
        ({"sglang_urls": ["http://a:port"]}, "not of the form"),
        ({"sglang_urls": ["http://a:1", "http://a:1/"]}, "names http://a:1 twice"),
        ({"rollout_backend": "torch"}, "needs --rollout-backend sglang"),
        ({"colocate": True}, "--colocate cannot share GPUs"),
        ({"weight_sync": "shared"}, "Use collective or disk"),
        ({"sglang_args": {"page-size": ["1"]}}, "--sglang-page-size has no effect"),
    ],
)
def test_attaching_is_checked_with_the_settings(overrides, message):
    with pytest.raises(ValidationError) as refusal:
        Attaching(**{"rollout_backend": "sglang", "sglang_urls": ["http://a:1"]} | overrides)
    [problem] = refusal.value.errors()
    assert message in problem["msg"]
    assert "secret" not in problem["msg"]


def test_sglangs_own_parser_knows_our_flags_for_a_gpu_and_those_that_we_refuse():
    require_sglang()
    settings = settings_for(
        colocate=True, trust_remote_code=True, use_rollout_routing_replay=True, sglang_args={"ep-size": ["8"]}
    )
    flags = command.server_flags(settings, Path("model"), AutoConfig.for_model("qwen3_moe"), "cuda", 8)
    program = """
import argparse, runpy, sys
runpy.run_path(sys.argv[1], run_name="__mp_main__")
from sglang.srt.server_args import ServerArgs
parser = argparse.ArgumentParser(allow_abbrev=False)
ServerArgs.add_cli_args(parser)
found = parser.parse_args(sys.argv[2:])
print(found.tp_size, found.ep_size, found.enable_memory_saver, found.mem_fraction_static)
print(*parser._option_string_actions)
"""
    launcher = Path(command.__file__).with_name("launch.py")
    output = subprocess.check_output(
        [command.interpreter(settings, "cpu"), "-c", program, launcher, *flags],
        env=command.server_environment(settings, "cpu", 1, 1),
        text=True,
    )
    parsed, known = output.splitlines()[-2:]
    assert parsed == "8 8 True 0.7"
    names = {flag.removeprefix("--") for flag in known.split() if flag.startswith("--")}
    refused = set(" ".join(command.REFUSED.values()).split())
    assert refused - names == set()
    # Refusing abbreviations must not catch a flag that only begins like a refused one.
    assert {name for name in names - refused if any(flag.startswith(name) for flag in refused)} == {"model"}
