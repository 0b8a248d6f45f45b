"""Learns what a run script would submit, by running it with the submit commands replaced by recorders."""

import contextlib
import itertools
import json
import os
import re
import shlex
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath

import relax
from relax.config import slime
from relax.config.foreign import ENTRYPOINT_FLAG, SLIME_FLAG
from relax.errors import UsageError
from relax.preflight.disarming import disarmed_environment

SECONDS = 60
SHIPPED_SHAPES = Path(relax.__file__).parents[1] / "scripts" / "models"
_FLAG_AS_COMMAND = re.compile(r"^(.+): line (\d+): (--[\w-]+): command not found")


@dataclass(frozen=True)
class Submission:
    arguments: list[str]
    """Those of `relax train`, or verl's overrides."""
    is_verls: bool
    folder: Path
    """Where the script stood when it submitted them."""
    shapes: Path
    """Its MODEL_CONFIG_DIR."""
    variables: dict[str, str]
    """Those that it gave the job, in Ray's --runtime-env-json."""
    moved: dict[str, Path]
    """The model files that were not where it looked for them, and those that were read instead."""

    @property
    def python_path(self) -> list[Path]:
        """The folders on this machine from which its job would import."""
        named = filter(None, self.variables.get("PYTHONPATH", "").split(":"))
        return [self.folder / name for name in named if os.path.isdir(self.folder / name)]  # noqa: PTH112 (never raises)


def shipped_shapes(folder: Path = SHIPPED_SHAPES) -> dict[str, Path]:
    """The configs in a folder of model files, by their names in lower case. Only a checkout has ours."""
    return {file.stem.lower(): file for file in sorted(folder.glob("*.json"))}


def is_script(word: str) -> bool:
    return word.endswith((".sh", ".bash")) and not word.startswith("-")


def read_script(script: Path, words: Sequence[str] = (), moved: dict[str, Path] | None = None) -> Submission:
    """`words` are the script's own arguments."""
    try:
        if b"\r\n" in script.read_bytes():
            raise UsageError(f"{script} has Windows line endings, which bash cannot run. Save it with LF endings.")
    except OSError as error:
        raise UsageError(f"cannot read the run script {script}: {error.strerror}.") from None
    shapes = _shapes(script)
    with tempfile.TemporaryDirectory(prefix="relax-script-") as name:
        scratch = Path(name)
        environment = disarmed_environment(scratch, moved or {}) | {"MODEL_CONFIG_DIR": str(shapes)}
        ending = _run(["bash", str(script.absolute()), *words], environment, scratch / "output")
        # What `set -x` traces may hold a key.
        lines = (scratch / "output").read_text(errors="replace").splitlines()
        lines = [line for line in lines if line.strip() and not line.startswith("+")]
        if not moved and (found := _moved_model_files(script, lines)):
            return read_script(script, words, found)
        if stray := next(filter(None, map(_FLAG_AS_COMMAND.search, lines)), None):
            raise UsageError(
                f"{stray[1]}, line {stray[2]}: bash runs {stray[3]} as a command, so the flags from there on never "
                "reach the job. A line before it probably lacks its closing backslash."
            )
        if not (scratch / "command").exists():
            last = "".join(f"\n  {line:.300}" for line in lines[-5:])
            raise UsageError(
                f"{script} {ending} without submitting a job by `relax submit` or `ray job submit ... -- COMMAND`."
                + (f" Its last lines:{last}" if last else "")
            )
        command = json.loads((scratch / "command").read_text())
        noted = scratch / "command.folder"
        folder = Path(os.fsdecode(noted.read_bytes())) if noted.exists() else Path.cwd()
        variables = _variables(scratch / "command.ray")
    return Submission(*_job(script, command), folder, shapes, variables, moved or {})


def _job(script: Path, command: list[str]) -> tuple[list[str], bool]:
    for index, word in enumerate(command[1:], 1):
        path, before, arguments = PurePath(word), PurePath(command[index - 1]).name, command[index + 1 :]
        if (before, word) == ("relax", "train"):
            return arguments, False
        if word == "relax.entrypoints.train" or path.parts[-2:] == ("entrypoints", "train.py"):
            return [*arguments, ENTRYPOINT_FLAG], False
        if word == "verl.trainer.main_ppo":
            return arguments, True
        if path.name in slime.PROGRAMS:
            return [*arguments, SLIME_FLAG, path.name], False
    program = itertools.takewhile(lambda word: not word.startswith("--"), command[:3])
    raise UsageError(
        f"{script} submits `{shlex.join(program)}`, which is not a trainer that Relax knows: its own, slime's "
        "train.py or train_async.py, or verl.trainer.main_ppo."
    )


def _variables(ray_command: Path) -> dict[str, str]:
    text = ray_command.read_text(errors="replace") if ray_command.exists() else ""
    given = re.search(r"\0--runtime-env-json[=\0]([^\0]*)", text)
    # Scripts that were never run with Ray's parser leave a comma over, so the pairs are read without one.
    return dict(re.findall(r'"(\w+)"\s*:\s*"([^"]*)"', given[1])) if given else {}


def _shapes(script: Path) -> Path:
    """A script from another checkout has its own, in that checkout's scripts/models."""
    theirs = (folder for folder in _model_folders(script) if any(folder.glob("*.sh")))
    return Path(os.environ.get("MODEL_CONFIG_DIR") or next(theirs, SHIPPED_SHAPES)).resolve()


def _model_folders(script: Path) -> list[Path]:
    return [parent / below for parent in script.resolve().parents[:4] for below in ("models", "scripts/models")]


def _moved_model_files(script: Path, output: list[str]) -> dict[str, Path]:
    """Scripts name a model file by where their checkout lies in a container, such as /root/slime."""
    named = {found[1] for line in output if (found := re.search(r": (/[^:]*/models/[^/:]+\.sh): ", line))}
    folders, moved = [*_model_folders(script), SHIPPED_SHAPES], {}
    for missing in (name for name in named if not os.path.exists(name)):  # noqa: PTH110 (never raises)
        if files := [file for folder in folders if os.path.isfile(file := folder / PurePath(missing).name)]:  # noqa: PTH113
            moved[missing] = files[0]
    return moved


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
