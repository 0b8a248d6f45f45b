"""Runs `relax train` on a tiny model as a user would, and looks at it from outside."""

import contextlib
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import psutil
from safetensors.numpy import load_file

from relax.errors import UsageError
from relax.record import Run
from tests.forked import Forked

REWARDS = Path(__file__).with_name("rewards.py")
ROWS, BATCH = 12, 4


def without_timings(rows):
    """As text, in which NaN equals itself."""
    kept = [
        {k: v for k, v in row.items() if not re.search("timestamp|_time_s|_per_s|mfu|peak_memory|slowest_", k)}
        for row in rows
    ]
    return json.dumps(kept, sort_keys=True)


def tiny_flags(model, folder, reward="gated"):
    folder.mkdir(exist_ok=True)
    rows = [{"prompt": f"Say {'a' * row}:", "label": "a"} for row in range(ROWS)]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    sizes = f"--rollout-batch-size {BATCH} --n-samples-per-prompt 4 --rollout-max-response-len 8 --rollout-shuffle"
    return [
        *("--hf-checkpoint", model, "--prompt-data", str(folder / "rows.jsonl"), "--run-dir", str(folder / "run")),
        *("--custom-rm-path", f"{REWARDS}:{reward}", "--rm-timeout", "500", "--rm-workers", "1"),
        *f"{sizes} --lr 3e-3 --record-samples all --cpu-threads 1".split(),
    ]


class Job:
    def __init__(self, model, folder, flags, reward="gated"):
        self.folder, self.run_dir = folder, folder / "run"
        self.arguments = [*tiny_flags(model, folder, reward), *flags.split()]
        self.process, self._descendants = None, set()

    def start(self, *more, prefix=None, env=None):
        """With a `prefix`, even an empty one, the command gets a new interpreter."""
        words, log = ["train", *self.arguments, *more], self.folder / "log"
        with log.open("a") as file:
            if prefix is None:
                self.process = Forked(words, log, log, env=env)
            else:
                command = [*prefix, sys.executable, "-m", "relax", *words]
                command = ["env", "--default-signal=INT,HUP", *command]  # A background job inherits them ignored.
                self.process = subprocess.Popen(command, stdout=file, stderr=file, env=env, start_new_session=True)
        return self

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def kill(self):
        if self.process and self.process.poll() is None:
            self.descendants()
            self.process.kill()
            self.process.wait()

    def descendants(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self._descendants |= set(psutil.Process(self.process.pid).children(recursive=True))
        return self._descendants

    def survivors(self):
        _, alive = psutil.wait_procs(list(self._descendants), timeout=15)
        return [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def allow(self, steps):
        """Holds the run in the rollout of the step after this one."""
        (self.folder / "gate.new").write_text(str(steps))
        (self.folder / "gate.new").replace(self.folder / "gate")
        return self

    def until(self, condition, seconds=300, pause=0.05):
        deadline = time.monotonic() + seconds
        while not (found := condition()):
            assert self.process.poll() is None and time.monotonic() < deadline, self.log
            time.sleep(pause)
        return found

    def reach(self, step):
        self.allow(step).until(lambda: self.steps()[-1:] and self.steps()[-1]["step"] >= step)

    def finish(self, status=0):
        self.descendants()
        self.allow(10**6)
        assert self.process.wait(400) == status, self.log
        return self

    def _read(self, what):
        try:
            return getattr(Run.open(self.run_dir), what)()
        except UsageError:  # Nothing is recorded yet.
            return []

    def steps(self):
        return [row for row in self._read("steps") if "reward_mean" in row]

    def samples(self):
        return self._read("samples")

    def events(self, kind):
        return [event for event in self._read("events") if event["kind"] == kind]

    def signal(self, pid, number):
        assert pid in {process.pid for process in self.descendants()}
        os.kill(pid, number)

    def weights(self):
        latest = max((self.run_dir / "checkpoints").glob("step-*"))
        return {name: array.tobytes() for name, array in load_file(latest / "model" / "model.safetensors").items()}
