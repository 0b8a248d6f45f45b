"""Learns what a run script would submit, by running it with the submit commands replaced by recorders."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import relax
from relax.config.foreign import SLIME_DEFAULTS_FLAG
from relax.errors import UsageError

CAPTURE_VARIABLE = "RELAX_CAPTURE_COMMAND"
"""Names the file in which `relax submit` and `relax train` write their command, as a JSON list, instead of acting."""
TRAINERS = (("-m", "relax.entrypoints.train"), ("relax", "train"))
SECONDS = 60

# Run scripts often begin by ending every Python process, and end by writing over a live job's log.
_DISARMED = dict.fromkeys(("kill", "killall", "pkill", "rm", "sleep", "ssh", "sudo"), ":") | {
    "tee": "exec cat",
    "ray": """
        [ "$1 $2" = "job submit" ] || exit 0
        while [ $# -gt 0 ] && [ "$1" != -- ]; do shift; done
        [ $# -eq 0 ] || exec sh "${0%/*}/relax" submit "$@"
    """,
    "relax": f"""
        [ "$1" = submit ] || [ "$1" = train ] || exit 0
        printf %s "$PWD" > "${CAPTURE_VARIABLE}.folder"
        export PYTHONPATH={shlex.quote(str(Path(relax.__file__).parents[1]))}
        exec {shlex.quote(sys.executable)} -m relax "$@"
    """,
}


@dataclass(frozen=True)
class Submission:
    arguments: list[str]
    """Those of `relax train`."""
    folder: Path
    """Where the script stood when it submitted them."""
    shapes: Path
    """Its MODEL_CONFIG_DIR."""


def is_script(word: str) -> bool:
    return word.endswith((".sh", ".bash")) and not word.startswith("-")


def read_script(script: Path, words: Sequence[str] = ()) -> Submission:
    """`words` are the script's own arguments."""
    try:
        if b"\r\n" in script.read_bytes():
            raise UsageError(f"{script} has Windows line endings, which bash cannot run. Save it with LF endings.")
    except OSError as error:
        raise UsageError(f"cannot read the run script {script}: {error.strerror}.") from None
    shapes = _shapes(script)
    with tempfile.TemporaryDirectory(prefix="relax-script-") as name:
        scratch = Path(name)
        environment = _environment(scratch) | {"MODEL_CONFIG_DIR": str(shapes)}
        ending = _run(["bash", str(script.absolute()), *words], environment, scratch / "output")
        if not (scratch / "command").exists():
            # What `set -x` traces may hold a key.
            lines = (scratch / "output").read_text(errors="replace").splitlines()
            last = "".join([f"\n  {line:.300}" for line in lines if line.strip() and not line.startswith("+")][-5:])
            raise UsageError(
                f"{script} {ending} without submitting a job by `relax submit` or `ray job submit ... -- COMMAND`."
                + (f" Its last lines:{last}" if last else "")
            )
        command = json.loads((scratch / "command").read_text())
        noted = scratch / "command.folder"
        folder = Path(os.fsdecode(noted.read_bytes())) if noted.exists() else Path.cwd()
    for index in range(1, len(command)):
        if (Path(command[index - 1]).name, command[index]) in TRAINERS:
            own = [SLIME_DEFAULTS_FLAG] if command[index - 1] == "-m" else []
            return Submission(command[index + 1 :] + own, folder, shapes)
    raise UsageError(
        f"{script} submits `{shlex.join(command[:2])}`, which is not Relax. "
        "Make it submit python3 -m relax.entrypoints.train."
    )


def _shapes(script: Path) -> Path:
    """A script from another checkout has its own, two folders up."""
    beside = script.absolute().parent / ".." / ".." / "models"
    ours = Path(relax.__file__).parents[1] / "scripts" / "models"
    return Path(os.environ.get("MODEL_CONFIG_DIR") or (beside if any(beside.glob("*.sh")) else ours)).resolve()


def _environment(scratch: Path) -> dict[str, str]:
    """Each command is a function, which outlasts a change of PATH, and a program, for `exec`, `xargs` and the like."""
    programs, prelude = scratch / "bin", scratch / "prelude"
    programs.mkdir()
    lines = [f"source {shlex.quote(own)}"] if (own := os.environ.get("BASH_ENV")) else []
    for name, body in _DISARMED.items():
        (programs / name).write_text(f"#!/bin/sh\n{body}\n")
        (programs / name).chmod(0o700)
        lines.append(f'{name}() {{ /bin/sh {shlex.quote(str(programs / name))} "$@"; }}')
    prelude.write_text("\n".join(lines))
    path = [str(programs), str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)]
    from_an_entrypoint = {"RUNTIME_ENV_JSON": "{}", "RAY_ADDRESS": "127.0.0.1:6379", "MASTER_ADDR": "127.0.0.1"}
    return {
        **from_an_entrypoint,
        **os.environ,
        "RELAX_ENTRYPOINT_MODE": "local",  # So the script sources no entrypoint, which might start a cluster.
        CAPTURE_VARIABLE: str(scratch / "command"),
        "BASH_ENV": str(prelude),
        "PATH": os.pathsep.join(path),
    }


def _run(command: list[str], environment: dict[str, str], output: Path) -> str:
    """Says how the script ended. Whatever it started ends with it."""
    with output.open("wb") as file:
        bash = subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=file, stderr=file, start_new_session=True
        )
    try:
        return f"ended with status {bash.wait(SECONDS)}"
    except subprocess.TimeoutExpired:
        return f"ran for {SECONDS} s"
    finally:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(bash.pid, signal.SIGKILL)
        bash.wait()
