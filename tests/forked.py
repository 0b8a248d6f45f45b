"""Runs commands and ranks in forks of one process that has done the imports, which take longer than most tests."""

import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

MODEL_TYPES = ["llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_moe", "qwen3_next", "gpt_oss"]
MODEL_TYPES += ["glm4_moe", "glm4_moe_lite", "deepseek_v3"]
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        *(
            f"relax.backends.{name}"
            for name in ("megatron.trainer", "megatron.cpu_shim", "torch.trainer", "torch.engine")
        ),
        *(f"transformers.models.{name}.modeling_{name}" for name in MODEL_TYPES),
        *("relax.api", "relax.runtime.local", "peft", "torch._dynamo"),
    ]
)


def as_in_a_terminal():
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs inherit it ignored.
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # So do those under nohup.


def _main(words, folder, environment, outputs):
    from relax.cli.main import main

    gc.freeze()  # A collection would copy every page that the fork shares.
    as_in_a_terminal()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT), descriptor)
    sys.exit(main(words))


class Forked:
    """The part of `subprocess.Popen` that the tests use. `stdout` and `stderr` are paths to append to."""

    def __init__(self, words, stdout, stderr, cwd=None, env=None):
        arguments = list(map(str, words)), cwd or Path.cwd(), dict(env or os.environ), (stdout, stderr)
        self._process = CONTEXT.Process(target=_main, args=arguments)
        self._process.start()
        self.pid, self.kill, self.terminate = self._process.pid, self._process.kill, self._process.terminate

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        return self._process.exitcode


def relax(*words, cwd=None, env=None):
    with tempfile.TemporaryDirectory() as folder:
        outputs = Path(folder, "out"), Path(folder, "err")
        process = Forked(words, *outputs, cwd, env)
        try:
            return subprocess.CompletedProcess(words, process.wait(), *(path.read_text() for path in outputs))
        finally:
            process.kill()
