import json
import re
import signal
import socket
import subprocess
import sys
import traceback as tracebacks
from functools import partial
from pathlib import Path

import pytest

from relax.logs.causes import CAUSES
from relax.logs.triage import triage
from tests.logs.helpers import CORPUS, DRIVER_DIES, NOISE, TIMEOUT, by, diagnose, steps, traceback

CASES = [json.loads(line) for line in (CORPUS / "cases.jsonl").read_text().splitlines()]
REPORTED = [
    pytest.param(labels.parent, case, id=f"{labels.parent.name}-{case['file']}")
    for labels in sorted(CORPUS.parent.glob("reported*/cases.jsonl"))
    for case in map(json.loads, labels.read_text().splitlines())
]


def messages():
    cause = None
    for line in Path(__file__).with_name("messages.txt").read_text().splitlines():
        if line.startswith("["):
            cause = line.strip("[]")
        elif line and not line.startswith("#"):
            message, _, place = line.replace("\\n", "\n").replace("\\t", "\t").partition(" @ ")
            text = f"{message[1:]}\n" if line.startswith("!") else traceback(message, *place.split(maxsplit=1))
            yield pytest.param(cause, text, id=f"{cause}-{line[:50]}")


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["file"])
def test_corpus(case):
    data = (CORPUS / case["file"]).read_bytes()
    diagnosis = triage([data])
    assert diagnosis.cause == case["cause"]
    if case["root_line"]:
        # For a leftover app, the line shown is the one that gives it away, and the failed assertion comes later.
        assert case["root_line"] in diagnosis.line or case["file"] == "42.log"
        assert diagnosis.line[-40:].encode()[:10] in data.split(b"\n")[diagnosis.line_number - 1]
        assert diagnosis.line in diagnosis.context


@pytest.mark.parametrize(("folder", "case"), REPORTED)
def test_reported_failures(folder, case):
    diagnosis = triage([(folder / case["file"]).read_bytes()])
    assert (diagnosis.cause == case["cause"]) != case.get("missed", False)
    assert (case["root_line"] or "") in (diagnosis.line or "")
    assert case.get("advice", "") in (diagnosis.advice or "")


@pytest.mark.parametrize(("cause", "text"), list(messages()))
def test_a_message_names_its_cause_alone_and_before_a_cascade(cause, text):
    assert diagnose(text).cause == cause
    written = text if text.startswith("(") else by("Worker pid=7", text)
    aftermath = DRIVER_DIES if cause == "insufficient_resources" else TIMEOUT + DRIVER_DIES
    if not text.startswith("step"):
        assert diagnose(steps(1), written, NOISE, aftermath).cause == cause
        assert diagnose(steps(1), by("Worker pid=7", text), steps(*range(2, 40))).cause == "none"


def test_the_table_has_every_label():
    labels = {case["cause"] for case in CASES} | {message.values[0] for message in messages()}
    assert set(CAUSES) == labels - {"none"} | {"stalled", "doctor_halt"}


def test_the_docs_list_every_cause_and_whether_to_retry():
    table = (Path(__file__).parents[2] / "docs/logs.md").read_text().partition("| Cause |")[2].partition("\n\n")[0]
    listed = {name: bool(retry) for name, retry in re.findall(r"\| `(\w+)` \|.*\| (yes )?\|", table)}
    assert listed == {name: cause.retryable for name, cause in CAUSES.items()}


def raised_by(action):
    try:
        action()
    except Exception:
        return diagnose(tracebacks.format_exc()).cause


def test_faults_of_the_operating_system(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = server.getsockname()
        assert raised_by(lambda: socket.create_server(address)) == "port_in_use"
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert raised_by(lambda: socket.create_connection(deaf.getsockname())) == "unreachable_address"
    assert raised_by(lambda: Path("/dev/full").write_text("weights")) == "disk_full"
    assert raised_by((tmp_path / "absent").read_text) == "missing_file"
    assert raised_by(lambda: bytearray(1 << 60)) == "host_oom"
    assert raised_by(lambda: __import__("no_such_module")) == "import_error"


def test_a_real_segfault():
    code = "import ctypes, resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); ctypes.string_at(0)"
    crash = subprocess.run([sys.executable, "-X", "faulthandler", "-c", code], capture_output=True)
    assert crash.returncode == -signal.SIGSEGV
    assert triage([crash.stderr]).cause == "native_crash"


def test_faults_of_torch_and_pyarrow(tmp_path):
    import pyarrow.parquet
    import torch

    nan = torch.tensor([float("nan"), 1.0])
    state = torch.nn.Linear(2, 2).state_dict()
    (tmp_path / "rows.parquet").write_text("prompt,label\n")
    assert raised_by(lambda: torch.ones(2, 3) @ torch.ones(2, 3)) == "shape_mismatch"
    assert raised_by(lambda: torch.ones(2) + torch.ones(3)) == "shape_mismatch"
    assert raised_by(lambda: torch.cat([torch.ones(1, 2), torch.ones(1, 3)])) == "shape_mismatch"
    assert raised_by(lambda: torch.nn.Linear(3, 3).load_state_dict(state)) == "shape_mismatch"
    assert raised_by(lambda: torch.multinomial(nan, 1)) == "nan_loss"
    assert raised_by(lambda: torch.empty(1 << 58)) == "host_oom"
    assert raised_by(lambda: pyarrow.parquet.read_table(tmp_path / "rows.parquet")) == "bad_data"


def test_damaged_checkpoints_and_tokens_that_the_embedding_lacks(tmp_path):
    import safetensors.torch
    import torch

    layer = torch.nn.Linear(8, 8)
    formats = [(torch.save, torch.load), (safetensors.torch.save_file, safetensors.torch.load_file)]
    for save, load in formats:
        save(layer.state_dict(), file := tmp_path / "weights")
        whole = file.read_bytes()
        for damaged in (b"", whole[:-100], b"version https://git-lfs.github.com/spec/v1\n"):
            file.write_bytes(damaged)
            assert raised_by(partial(load, file)) == "bad_checkpoint"
    saved = torch.optim.Adam([layer.weight]).state_dict()
    assert raised_by(lambda: torch.optim.Adam(layer.parameters()).load_state_dict(saved)) == "bad_checkpoint"
    assert raised_by(lambda: torch.nn.Embedding(4, 2)(torch.tensor([4]))) == "token_out_of_vocab"


def test_running_out_of_open_files():
    code = "from resource import *; setrlimit(RLIMIT_NOFILE, (16, 16)); [open('/dev/null') for _ in 'x' * 20]"
    assert triage([subprocess.run([sys.executable, "-c", code], capture_output=True).stderr]).cause == "process_limit"


@pytest.mark.parametrize("healthy", [case["file"] for case in CASES if case["cause"] == "none"])
def test_the_scares_of_a_healthy_log_do_not_mislead_about_a_later_failure(healthy):
    before = (CORPUS / healthy).read_bytes().partition(b"\n\n---")[0] + b"\n"
    found = {case["file"]: triage([before, (CORPUS / case["file"]).read_bytes()]).cause for case in CASES}
    assert found == {case["file"]: case["cause"] for case in CASES}
