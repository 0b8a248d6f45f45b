"""`relax rehearse`."""

import tempfile
from pathlib import Path

from relax.cli.given_job import JOB_USAGE
from relax.cli.training import checked_job, take_own_options
from relax.config.flags import Parser
from relax.config.settings import Settings
from relax.errors import UsageError
from relax.jobs.processes import exit_on_sigterm
from relax.training.plan import format_report


def rehearse(argv: list[str]) -> int:
    parser = Parser(
        "relax rehearse",
        "Checks a GPU job at full size, then runs a shrunken copy of it on this CPU, with random weights: three "
        "steps, a save and a resume. It touches none of the job's folders, clusters or trackers.",
        "relax rehearse scripts/training/text/run-qwen3-4B-8xgpu.sh --custom-rm-path my_reward.py:score",
        usage=JOB_USAGE,
    )
    parser.add_argument(
        "--parallel-cap", type=int, default=2, metavar="N", help="Most that each parallel size may be. (default: 2)"
    )
    parser.add_argument(
        "--keep-engine", action="store_true", help="If the job uses SGLang, start it on the CPU, not the torch engine."
    )
    parser.add_argument(
        "--keep-files",
        type=lambda name: Path(name).expanduser().resolve(),
        metavar="FOLDER",
        help="Leave the tiny model and its run in this new folder.",
    )
    options, words = take_own_options(argv, parser)
    if not words:
        parser.error("there is no job to rehearse. Give a settings file, a run script or flags")
    if options.parallel_cap < 1:
        parser.error("--parallel-cap must be at least 1")
    with (
        checked_job(words, parser, options.model_config, elsewhere=True) as job,
        tempfile.TemporaryDirectory(prefix="relax-rehearsal-") as scratch,
    ):
        from relax.rehearsal import Rehearsal  # This imports torch, which --help and a bad job do not need.

        if job.settings.debug_rollout_only or job.settings.debug_train_only:
            raise UsageError("a rehearsal runs both halves of a job. Leave the --debug flags out.")
        exit_on_sigterm()
        if options.keep_files:
            _create_keep_folder(options.keep_files, job.settings)
        print(format_report(job.report), end="\n\n", flush=True)
        rehearsal = Rehearsal(job, options.keep_files or Path(scratch), options.parallel_cap, options.keep_engine)
        print(format_report(rehearsal.changes()), end="\n\n", flush=True)
        print(format_report(rehearsal.run()))
    return 0


def _create_keep_folder(folder: Path, job: Settings) -> None:
    for theirs in filter(None, (job.run_dir, job.save, job.save_hf, job.load)):
        path = Path(theirs).expanduser().resolve()
        if folder.is_relative_to(path) or path.is_relative_to(folder):
            raise UsageError(f"--keep-files {folder} overlaps {theirs}, which is the job's own. Choose another.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise UsageError(f"--keep-files {folder} is not empty. Choose a new folder.")
    except OSError as error:
        raise UsageError(f"cannot use --keep-files {folder}: {error.strerror}.") from None
