"""A server with SGLang's stock settings, which another process owns."""

import asyncio
import json
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import requests

from relax.backends.sglang.engine import SGLangEngine
from relax.errors import RelaxError, UsageError
from tests.backends.sglang.helpers import (
    Policy,
    assert_a_tensor_that_the_server_skips_is_named,
    assert_each_dropped_tensor_is_named,
    require_sglang,
    sample,
    settings_for,
)
from tests.tiny import save_tiny_model

pytestmark = pytest.mark.cluster

OWNER = """
import json, sys
from relax.backends.sglang import command
from relax.backends.sglang.server import Server
from relax.config.settings import Settings

settings = Settings.model_construct()
flags = "--device cpu --dtype float32 --attention-backend torch_native --max-total-tokens 4096 --sleep-on-idle"
server = Server(
    command.interpreter(settings, "cpu"),
    ["--model-path", sys.argv[1], *flags.split()],
    command.server_environment(settings, "cpu", 1, 1),
)
print(json.dumps([server.url, server.key, str(server.folder)]), flush=True)
server.raise_if_dead("in a test", grace=600)
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    # Tied, with biases, and wide enough for its weights to fill several buckets.
    return save_tiny_model(tmp_path_factory.mktemp("qwen2"), "qwen2", intermediate_size=2048)


@pytest.fixture(scope="module")
def owner(model):
    require_sglang()
    with (
        subprocess.Popen([sys.executable, "-c", OWNER, model], stdout=subprocess.PIPE) as owner,
        pytest.MonkeyPatch.context() as patch,
    ):
        try:
            owner.url, owner.key, owner.folder = json.loads(owner.stdout.readline())
            patch.setenv("SGLANG_API_KEY", owner.key)
            while not is_up(owner.url):
                assert owner.poll() is None
                time.sleep(0.5)
            yield owner
        finally:
            owner.kill()


def is_up(url):
    try:
        return requests.get(f"{url}/health", timeout=30).ok
    except requests.ConnectionError:
        return False


def test_it_serves_only_once_it_has_this_runs_weights(owner, model, tmp_path):
    async def scenario():
        engine, policy = SGLangEngine(settings_for(model), 0, owner.url), Policy(model, tmp_path)
        assert await engine.health() == -1
        with pytest.raises(RelaxError, match="has not been sent this run's weights"):
            await sample(engine)
        for mode in ("auto", "collective", "disk"):
            await policy.update(engine, mode)
            [completion] = await sample(engine)
            assert completion.weight_version == await engine.health() == policy.version
            assert policy.gap(completion) < 1e-4
        await engine.close()

    asyncio.run(scenario())
    assert is_up(owner.url)


def test_a_tensor_that_is_skipped_or_dropped_is_named(owner, model, tmp_path):
    async def scenario():
        engine, policy = SGLangEngine(settings_for(model), 0, owner.url), Policy(model, tmp_path)
        await assert_a_tensor_that_the_server_skips_is_named(engine, policy, "model.layers.0.mlp.down_proj.weight")
        await assert_each_dropped_tensor_is_named(engine, policy)
        assert policy.gap((await sample(engine))[0]) < 1e-4
        await engine.close()

    asyncio.run(scenario())


def test_a_new_run_takes_over_from_one_that_died_in_an_update_and_the_old_one_notices(owner, model, tmp_path):
    async def scenario():
        old, policy = SGLangEngine(settings_for(model), 0, owner.url), Policy(model, tmp_path)
        await policy.update(old)
        await SGLangEngine(settings_for(model), 0, owner.url).begin_update()

        new = SGLangEngine(settings_for(model), 0, owner.url)
        await policy.update(new)
        assert policy.gap((await sample(new))[0]) < 1e-4
        for call in (old.health(), sample(old)):
            with pytest.raises(RelaxError, match="restarted, or another run is using it"):
                await call

    asyncio.run(scenario())


def test_a_server_that_does_not_suit_is_refused(owner, model, tiny_model, monkeypatch):
    with pytest.raises(UsageError, match="serves a qwen2 model, but --hf-checkpoint is a llama"):
        SGLangEngine(settings_for(tiny_model), 0, owner.url)
    with pytest.raises(UsageError, match=r"--sglang-urls: .* answered /model_info with 404"):
        SGLangEngine(settings_for(model), 0, f"{owner.url}/v1")
    for key, message in [("wrong-secret", "refused our key. Set SGLANG_API_KEY"), ("a\nsecret", "cannot be sent")]:
        monkeypatch.setenv("SGLANG_API_KEY", key)
        with pytest.raises(UsageError, match=message) as refusal:
            SGLangEngine(settings_for(model), 0, owner.url)
        assert "secret" not in str(refusal.value)


def test_kill_9_of_its_owner_leaves_nothing_of_a_server(owner, model):
    """This ends the shared server, so it comes last."""
    processes = psutil.Process(owner.pid).children(recursive=True)
    mapped = {region.path for process in processes for region in process.memory_maps()}
    files = [Path(path) for path in [owner.folder, *mapped] if path.startswith((owner.folder, "/dev/shm/"))]
    assert len(processes) >= 3
    assert sum(file.exists() for file in files) >= 2

    owner.kill()

    def left():
        running = [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]
        return running + [file for file in files if file.exists()]

    deadline = time.monotonic() + 30
    while left() and time.monotonic() < deadline:
        time.sleep(0.5)
    assert not left()
    with pytest.raises(UsageError, match=f"--sglang-urls: The SGLang server at {owner.url} did not answer"):
        SGLangEngine(settings_for(model), 0, owner.url)
