"""Dispatches to a command. Only that command's module is imported, so the light ones start at once."""

import importlib
import os
import sys
import traceback
from collections.abc import Sequence

from relax import __version__
from relax.errors import RelaxError, UsageError, suggestion
from relax.importing import forget_files
from relax.masking import masked
from relax.process import masked_streams, prepare_process

# Command: (module in relax.cli, summary). The module has a function of the command's name, from arguments to status.
COMMANDS = {
    "init": ("starter", "Write a project to start from: settings, data, a reward and scripts"),
    "train": ("training", "Train a model"),
    "check": ("training", "Check settings, data and reward without starting anything"),
    "plan": ("plan", "Propose parallel layouts that fit a model on some GPUs"),
    "migrate": ("migrate", "Print a run script of slime, verl or the earlier Relax as a settings file"),
    "rehearse": ("rehearsal", "Run a shrunken copy of a GPU job on this CPU"),
    "rlhf": ("rlhf", "Train a reward model, an SFT actor, and then the actor against the reward model"),
    "data": ("data", "Show a data file's rows as they are understood, or convert them for RLHF"),
    "judge": ("judge", "Check a judge model on labelled rows, or fill in a file's scores with it"),
    "eval": ("models", "Score a model on held-out prompts"),
    "export": ("models", "Write a run's latest weights as a Hugging Face folder"),
    "convert": ("convert", "Convert weights between Hugging Face, Meta, torchtune and PyTorch distributed"),
    "scale": ("scale", "Change the number of engines of a live run"),
    "cluster": ("cluster", "Form a Ray cluster, or take it down"),
    "submit": ("jobs", "Submit a job to a cluster"),
    "status": ("jobs", "Show the state of a cluster or a job"),
    "stop": ("jobs", "Stop a job"),
    "stacks": ("stacks", "Show where each rank and engine of a live job is, and the odd one out"),
    "cleanup": ("jobs", "Remove what ended jobs left on a cluster"),
    "validate": ("jobs", "Submit a run script, watch it, and resubmit after a fix"),
    "logs": ("logs", "Print a job's log without the noise"),
    "triage": ("logs", "Name the cause of a job's failure"),
    "metrics": ("runs", "Print a run's metrics, one JSON object a step"),
    "ls": ("runs", "List recorded runs"),
    "show": ("runs", "Summarise a run"),
    "samples": ("samples", "Print a run's recorded samples"),
    "diff": ("reports", "Compare two runs"),
    "report": ("reports", "Write a run's report as one HTML file"),
    "doctor": ("doctor", "Find what went wrong in a run"),
    "explain": ("explain", "Find the cause of a log-prob gap or of a bad step, by experiment"),
    "watch": ("doctor", "Follow a live run and report findings"),
    "synth": ("doctor", "Write a synthetic run, for demonstrations"),
}
# On stdout, these print what users' code, workers or a log said. The others print data, which stays as it is.
PRINT_MESSAGES = ("train", "check", "rehearse", "rlhf", "eval", "validate", "triage", "migrate", "stacks", "explain")


def usage() -> str:
    commands = "\n".join(f"  {name:10}{summary}" for name, (_, summary) in COMMANDS.items())
    return f"usage: relax COMMAND [ARGUMENTS]\n\n{commands}\n\nrelax COMMAND --help describes a command."


def _dispatch(name: str, arguments: list[str]) -> int:
    if name in ("-h", "--help", "--version"):
        print(f"relax {__version__}" if name == "--version" else usage())
        return 0
    if name not in COMMANDS:
        raise UsageError(f"there is no command {name!r}.{suggestion(name, COMMANDS)} See relax --help.")
    prepare_process()
    forget_files()
    module = importlib.import_module(f"relax.cli.{COMMANDS[name][0]}")
    status: int = getattr(module, name)(arguments)
    sys.stdout.flush()
    return status


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    with masked_streams(stdout=bool(words) and words[0] in PRINT_MESSAGES):
        sys.excepthook = lambda _, error, __: print(masked("".join(traceback.format_exception(error))), file=sys.stderr)
        return _run(words)


def _run(words: list[str]) -> int:
    if not words:
        print(usage(), file=sys.stderr)
        return 2
    try:
        return _dispatch(words[0], words[1:])
    except RelaxError as error:
        print(f"relax: error: {error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt as error:
        print("relax: interrupted", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        return 130
    except BrokenPipeError:
        # The reader has had enough, as `head` does. Python would complain again while flushing at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
