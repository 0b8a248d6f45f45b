"""What is refused, or answered, before any cluster is involved."""

import json
import sys

import pytest

from relax.errors import RelaxError, UsageError
from relax.jobs import auth, diagnostics, head, network, ownership, visibility
from tests.jobs.hosts import CPU_SCRIPT, ENTRYPOINTS, ROOT, Host, free_port


@pytest.mark.parametrize(
    "address, parts",
    [("10.0.0.5", ("10.0.0.5", 6379)), ("head.svc:7000 ", ("head.svc", 7000)), ("[fd00::1]:7", ("fd00::1", 7))],
)
def test_an_address_has_port_6379_unless_it_names_another(address, parts):
    assert network.split_address(address) == parts


@pytest.mark.parametrize("address", ["", ":6379", "a:b", "a:99999", "ray://a:10001"])
def test_a_bad_address_is_refused(address):
    with pytest.raises(UsageError, match="HOST:PORT"):
        network.split_address(address)


@pytest.mark.parametrize("ray_version, python_version", [("2.9.0", None), (None, "3.8.10")])
def test_other_versions_are_refused_with_both_named(ray_version, python_version):
    with pytest.raises(RelaxError, match=rf"{ray_version or python_version}.*Python 3\.{sys.version_info.minor}"):
        head.check_versions("head:6379", ray_version, python_version)


@pytest.mark.parametrize("content", [b"\xef\xbb\xbfhush", b"hush\nhush", "hush".encode("utf-16"), b"\n"])
def test_a_damaged_token_file_is_named_and_never_quoted(content, tmp_path, monkeypatch):
    (tmp_path / "token").write_bytes(content)
    monkeypatch.delenv("RAY_AUTH_TOKEN", raising=False)
    monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", str(tmp_path / "token"))
    with pytest.raises(UsageError, match=str(tmp_path)) as refusal:
        auth.find_token()
    assert "hush" not in str(refusal.value).replace(str(tmp_path), "")


@pytest.mark.parametrize(
    "name", ["default", "relax-rollout", "relax-rollout-job01000000", "my-relax-a-job01000000-abcdef"]
)
def test_a_name_that_only_resembles_ours_has_no_owner(name):
    assert ownership.owner_of_name(name) is None


def test_a_run_directory_inside_the_upload_is_refused(tmp_path, monkeypatch):
    upload = tmp_path / "session_1" / "runtime_resources" / "working_dir_files" / "_ray_pkg_0123"
    upload.mkdir(parents=True)
    monkeypatch.chdir(upload)
    visibility.refuse_transient_run_dir(tmp_path / "runs")
    with pytest.raises(UsageError, match="uploaded copy"):
        visibility.refuse_transient_run_dir("runs/first")


@pytest.mark.parametrize("text", ["soon", "-1", "nan", "inf"])
def test_a_bad_dump_interval_is_refused(text, monkeypatch):
    monkeypatch.setenv("RELAX_FAULTHANDLER_INTERVAL_SEC", text)
    with pytest.raises(UsageError, match="RELAX_FAULTHANDLER_INTERVAL_SEC"):
        diagnostics.stack_dump_interval()


def test_a_silent_address_stops_ray_job_before_the_script_runs(tmp_path):
    host, address = Host(tmp_path), f"127.0.0.1:{free_port()}"
    done = host.run("bash", ENTRYPOINTS / "ray-job.sh", host.script("a.sh", "touch ran"), status=1, RAY_ADDRESS=address)
    assert f"no Ray cluster answers at {address}" in done.stderr and not (host.cwd / "ran").exists()


@pytest.mark.parametrize("through", [[], [ENTRYPOINTS / "ray-job.sh"], [ENTRYPOINTS / "spmd-multinode.sh"]])
def test_a_run_scripts_command_can_be_captured_without_starting_anything(tmp_path, through):
    host = Host(tmp_path, RELAX_CAPTURE_COMMAND=tmp_path / "argv", GCS_PORT="would be refused")
    host.run("bash", *through, CPU_SCRIPT, "--system-prompt", "two words", NUM_ROLLOUT=3, MODEL_DIR="/models")
    argv = json.loads((tmp_path / "argv").read_text())
    assert argv[:4] == ["python3", "-m", "relax.entrypoints.train", str(ROOT / "configs" / "quickstart.yaml")]
    assert argv[4:8] == ["--hf-checkpoint", "/models/SmolLM2-135M-Instruct", "--num-rollout", "3"]
    assert argv[-2:] == ["--system-prompt", "two words"]

    older = f'source "{ENTRYPOINTS}/local.sh"\n'
    older += 'ray job submit --runtime-env-json="$RUNTIME_ENV_JSON" -- python3 a.py -- b'
    host.run("bash", "-eu", host.script("older.sh", older))
    assert json.loads((tmp_path / "argv").read_text()) == ["python3", "a.py", "--", "b"]
    assert [path.name for path in (*host.home.iterdir(), *host.cwd.iterdir())] == ["older.sh"]
