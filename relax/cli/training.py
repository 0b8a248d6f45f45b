"""`relax train` and `relax check`."""

import argparse
import contextlib
import json
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from relax.algorithms.parts import TABLES
from relax.backends.models import model_folder
from relax.cli.given_job import JOB_USAGE, GivenJob, add_config_argument, given_job
from relax.config.flags import Parser, parse_settings
from relax.config.foreign import SLIME_FLAG
from relax.config.merging import log_differences
from relax.config.section import flag
from relax.config.settings import Settings
from relax.errors import UsageError
from relax.importing import is_path
from relax.preflight.checks import Refused, preflight
from relax.preflight.disarming import CAPTURE_VARIABLE
from relax.preflight.environment import environment_report
from relax.preflight.script import is_script
from relax.preflight.stand_ins import StandInTask, model_is_elsewhere, shipped_config, stand_in_task
from relax.process import use_transformers_without_torch
from relax.record import Run
from relax.rollout.evaluation import describe
from relax.runtime.job import run_training
from relax.training.plan import Plan, format_report

logger = logging.getLogger(__name__)


def read_settings(argv: list[str], parser: Parser) -> Settings:
    add_config_argument(parser)
    return parse_settings(argv, parser, Settings)[0]


def take_own_options(argv: list[str], parser: Parser) -> tuple[argparse.Namespace, list[str]]:
    """Adds --model-config to `parser`. Returns the options that it has by then, and the words about the job."""
    parser.add_argument(
        "--model-config",
        type=lambda name: Path(name).expanduser().absolute(),
        metavar="config.json",
        help="The model's config, where the model is not at hand. What else is missing may then be stood in for.",
    )
    if {"-h", "--help"} & set(argv):
        read_settings(["--help"], parser)
    return parser.parse_known_args(argv)


def _stand_ins(job: GivenJob, settings: Settings, config: Path | None, typed: set[str]) -> StandInTask | None:
    if not config and (job.submission or settings.states_a_shape) and model_is_elsewhere(settings, typed):
        config = shipped_config(settings, job.submission.shapes if job.submission else None)
        return stand_in_task(settings, config, typed) if config or settings.states_a_shape else None
    return stand_in_task(settings, config, typed) if config else None


@contextlib.contextmanager
def checked_job(
    words: list[str], parser: Parser, model_config: Path | None, *, elsewhere: bool = False
) -> Iterator[Plan]:
    """Refuses a job with all that stands in its way. Inside, the working directory is the job's."""
    typed = {*words, *(word.partition("=")[2] for word in words)}
    with given_job(words, parser) as job:
        settings, obstacles = job.settings, job.translation.obstacles
        log_differences(job.translation)
        if settings is None:
            raise obstacles.error()
        if "spec" in job.translation.refused:  # The shape flags alone would pass for another architecture.
            print(format_report([("Architecture", "not supported, so the model and the data were not checked")]))
            raise obstacles.error()
        for name, note in job.to_port.items():
            if name == "custom_generate_function_path":  # It would post to slime's router, so it cannot work.
                obstacles.add(f"{note}.", flag(name))
            else:
                logger.info("Note: %s.", note)
        sys.path += map(str, job.submission.python_path if job.submission else ())
        try:
            stand_ins = _stand_ins(job, settings, model_config, typed)
        except UsageError as error:
            obstacles.add(str(error))
            raise obstacles.error() from None
        os.environ.update(job.translation.variables)
        try:
            plan = preflight(settings, elsewhere=elsewhere, stand_ins=stand_ins, obstacles=obstacles)
        except Refused as error:
            print(format_report(error.report), flush=True)
            raise
        if job.submission and (job.submission.is_verls or SLIME_FLAG in job.submission.arguments):
            plan.report.append(("To run it", f"relax migrate {words[0]} > job.yaml, and then relax submit job.yaml"))
        yield plan


def train(argv: list[str]) -> int:
    if capture := os.environ.get(CAPTURE_VARIABLE):
        Path(capture).write_text(json.dumps(["relax", "train", *argv]))
        return 0
    if argv and is_script(argv[0]):
        raise UsageError(f"{argv[0]} is a run script, which submits its own job. Run it with bash.")
    parser = Parser(
        "relax train",
        "Trains a model. Flags override the file. The same --run-dir again resumes.",
        "relax train configs/quickstart.yaml --prompt-data mine.csv --run-dir runs/mine",
        usage="%(prog)s [CONFIG.yaml] [FLAGS]",
    )
    settings = read_settings(argv, parser)
    if not settings.in_process and not _may_need_torch(settings):
        use_transformers_without_torch()
    run_and_report(settings)
    return 0


def _may_need_torch(s: Settings) -> bool:
    """Whether this process runs the user's code, processes images, or merges an adapter."""
    own_filter = s.dynamic_sampling_filter_path not in (None, "", "nonzero_std")
    own_parts = any(is_path(getattr(s, name)) for name in ("algorithm", *TABLES))
    if s.trust_remote_code or own_filter or own_parts or s.may_have_media or (s.lora_rank and s.save_hf):
        return True
    with contextlib.suppress(UsageError):
        return (model_folder(s.hf_checkpoint or ".", weights=False) / "preprocessor_config.json").exists()
    return False


def run_and_report(settings: Settings) -> Path | None:
    """Prints the held-out results. Returns the folder of --save-hf."""
    plan, exported = run_training(settings)
    if plan.held_out and plan.run_dir.exists():
        _print_held_out(plan.run_dir, list(plan.held_out))
    return exported


def _print_held_out(run_dir: Path, names: list[str]) -> None:
    rows = Run.open(run_dir).steps()
    for name in names:
        evaluated = [row for row in rows if f"eval.{name}.prompts" in row]
        for row in evaluated[:1] + evaluated[1:][-1:]:
            when = f"after {row['step']} steps" if row["step"] else "before training"
            print(f"{name} {when}: {describe(name, row)}")


def check(argv: list[str]) -> int:
    parser = Parser(
        "relax check",
        "Checks settings against the model, the data and the reward, without starting anything. "
        "With no arguments, reports on this machine.",
        "relax check configs/quickstart.yaml --rollout-batch-size 16\n"
        "relax check scripts/training/text/run-qwen3-4B-8xgpu.sh --tensor-model-parallel-size 4",
        usage=JOB_USAGE,
    )
    if not argv:
        for heading, text in environment_report():
            print(f"{heading:14} {text}", flush=True)
        return 0
    options, words = take_own_options(argv, parser)
    with checked_job(words, parser, options.model_config) as plan:
        checkpoint = None if isinstance(plan.task, StandInTask) else plan.checkpoint_to_resume()
        print(format_report(plan.report + ([("Resuming", str(checkpoint.folder))] if checkpoint else [])))
    return 0
