"""`relax train` and `relax check`."""

import logging
from pathlib import Path

from relax.config.flags import Parser, parse_settings
from relax.config.settings import Settings

logger = logging.getLogger(__name__)


def read_settings(argv: list[str], parser: Parser) -> Settings:
    parser.add_argument("config", nargs="?", metavar="CONFIG.yaml", help="Settings, by their names with underscores.")
    settings, arguments = parse_settings(argv, parser, Settings)
    if arguments.not_needed:
        logger.info("Not needed here, and accepted: %s", ", ".join(arguments.not_needed))
    return settings


def train(argv: list[str]) -> int:
    parser = Parser(
        "relax train",
        "Trains a model. Flags override the file. The same --run-dir again resumes.",
        "relax train configs/quickstart.yaml --prompt-data mine.csv --run-dir runs/mine",
        usage="%(prog)s [CONFIG.yaml] [FLAGS]",
    )
    settings = read_settings(argv, parser)

    from relax.checkpoint.export import export_model
    from relax.checkpoint.store import CheckpointStore
    from relax.preflight.plan import export_folder, format_report, preflight

    plan = preflight(settings, running=True)
    checkpoint = plan.checkpoint_to_resume()
    logger.info("%s", format_report(plan.report + ([("Resuming", str(checkpoint.folder))] if checkpoint else [])))
    finished = checkpoint is not None and checkpoint.step >= settings.num_rollout
    if finished:
        logger.info(
            "All %d steps are done already. Raise --num-rollout, or choose another --run-dir.", settings.num_rollout
        )
    else:
        from relax.runtime.job import run_job

        run_job(plan, checkpoint)
    if (target := export_folder(settings)) and not (finished and target.exists()):
        last = (
            checkpoint.folder
            if checkpoint and finished
            else CheckpointStore(plan.run_dir).folders()[settings.num_rollout]
        )
        export_model(last, target)
        logger.info("Exported %s", target)
    if plan.held_out and plan.run_dir.exists():
        _print_held_out(plan.run_dir, list(plan.held_out))
    return 0


def _print_held_out(run_dir: Path, names: list[str]) -> None:
    from relax.record import Run
    from relax.rollout.evaluation import describe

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
        "relax check configs/quickstart.yaml --rollout-batch-size 16",
        usage="%(prog)s [CONFIG.yaml] [FLAGS]",
    )
    if not argv:
        from relax.preflight.environment import environment_report

        for heading, text in environment_report():
            print(f"{heading:14} {text}", flush=True)
        return 0
    settings = read_settings(argv, parser)

    from relax.preflight.plan import format_report, preflight

    plan = preflight(settings)
    checkpoint = plan.checkpoint_to_resume()
    print(format_report(plan.report + ([("Resuming", str(checkpoint.folder))] if checkpoint else [])))
    return 0
