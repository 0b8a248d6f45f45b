"""Runs `relax` in this process, in an empty folder, where nothing can start Ray."""

import json
import logging
from pathlib import Path

import pytest

from relax.cli.main import main

ROOT = Path(__file__).parents[2]
SCRIPTS = ROOT / "scripts" / "training" / "text"
DENSE, MOE = SCRIPTS / "run-qwen3-4B-8xgpu.sh", SCRIPTS / "run-qwen3-30B-A3B-8xgpu.sh"
SCRIPT_VARIABLES = ("MODEL_DIR", "DATA_DIR", "EXP_DIR", "MODEL_CONFIG_DIR", "NUM_GPUS", "NUM_ROLLOUT")


class Relax:
    def __init__(self, capture):
        self._capture = capture

    def _run(self, words):
        status = main([str(word) for word in words])
        return status, *self._capture.readouterr()

    def report(self, *words):
        """The text under each heading."""
        status, out, err = self._run(words)
        assert status == 0, err
        report = {}
        for line in out.splitlines():
            report[line[:14].strip()] = f"{report.get(line[:14].strip(), '')}{line[15:]}\n"
        return report

    def refusal(self, *words, status=2):
        actual, _, err = self._run(words)
        assert actual == status, err
        assert err.count("relax: error: ") == 1
        assert status != 2 or "Traceback" not in err
        return err


@pytest.fixture
def relax(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in SCRIPT_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("relax.preflight.checks.local_gpus", lambda: 0)
    monkeypatch.setattr("relax.jobs.private.private_cluster", lambda *_: pytest.fail("Ray was started"))
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    logger = logging.getLogger("relax")
    for name in ("handlers", "propagate"):  # Put back afterwards: `main` points the logger at this test's stderr.
        monkeypatch.setattr(logger, name, getattr(logger, name))
    return Relax(capsys)


def write_rows(path, count=10):
    Path(path).write_text("".join(json.dumps({"prompt": f"{n} + 1?", "label": n + 1}) + "\n" for n in range(count)))
    return path
