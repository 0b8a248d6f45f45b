"""Reads the job that a command is given: a YAML file, a run script of ours or of another system, or flags."""

import argparse
import contextlib
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from relax.config import verl
from relax.config.flags import Parser, read_flags
from relax.config.foreign import LACKING_VARIABLES
from relax.config.section import flag
from relax.config.settings import Settings
from relax.config.translation import Translation
from relax.preflight.script import Submission, is_script, read_script

JOB_USAGE = "%(prog)s [CONFIG.yaml | RUN_SCRIPT.sh] [FLAGS]"
CODE_SETTINGS = ("custom_generate_function_path", "custom_rm_path", "dynamic_sampling_filter_path")


@dataclass(frozen=True)
class GivenJob:
    settings: Settings | None
    """Without what the translation refused. None if that leaves no valid settings."""
    translation: Translation
    submission: Submission | None
    to_port: dict[str, str]
    """A sentence for each of its own functions that is written against slime, by the setting that names it."""


def add_config_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", nargs="?", metavar="CONFIG.yaml", help="Settings, by their names with underscores.")


def _without_replaced_data(arguments: list[str], added: list[str]) -> list[str]:
    """Data that is named beside a script takes the place of the script's own."""
    replaced = {word.partition("=")[0] for word in added} & {"--prompt-data", "--sft-data"}
    kept, flag = [], ""
    for word in arguments:
        flag = word.partition("=")[0] if word.startswith("--") else flag
        kept += [word] * (flag not in replaced)
    return kept


def _to_port(settings: Settings, folders: list[Path]) -> Iterator[tuple[str, str]]:
    for name in CODE_SETTINGS:
        path = getattr(settings, name) or ""
        relative = path.partition(":")[0] if ":" in path else path.rpartition(".")[0].replace(".", "/") + ".py"
        for file in (folder / relative for folder in folders):
            with contextlib.suppress(OSError):
                if re.search(rb"(?m)^\s*(from|import) slime\b", file.read_bytes()):
                    yield name, f"{flag(name)} is in {file}, which imports slime. Port it, as docs/migrating.md says"
                break


@contextlib.contextmanager
def given_job(words: list[str], parser: Parser) -> Iterator[GivenJob]:
    """Inside, the working directory is the job's."""
    submission, job, folders = None, Translation(), list[Path]()
    if words and is_script(words[0]):
        own = list(itertools.takewhile(lambda word: not word.startswith("--"), words[1:]))
        submission = read_script(Path(words[0]), own)
        folders = [*submission.python_path, *Path(words[0]).absolute().parents[:4]]
        words = words[1 + len(own) :]  # Many scripts pass no arguments on, so the flags are added here.
        if submission.is_verls:
            job = verl.translate(submission.arguments)
        else:
            words = _without_replaced_data(submission.arguments, words) + words
        job.remarks += [f"{missing} is not there, so {file} was read" for missing, file in submission.moved.items()]
        for name, reason in LACKING_VARIABLES.items():
            if submission.variables.get(name, "0") != "0":
                job.values[name] = submission.variables[name]
                job.refuse(name, f"the variable {name} is not supported: {reason}.")
    add_config_argument(parser)
    with contextlib.chdir(submission.folder) if submission else contextlib.nullcontext():
        settings, _, job = read_flags(words, parser, Settings, job=job)
        yield GivenJob(settings, job, submission, dict(_to_port(settings, folders)) if settings else {})
