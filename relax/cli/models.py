"""`relax eval` and `relax export`."""

import asyncio
import json
import logging
from pathlib import Path
from typing import Any

from relax.checkpoint.export import export_model, find_weights
from relax.checkpoint.store import MANIFEST
from relax.config.files import read_settings_file
from relax.config.flags import Parser, parse_settings
from relax.config.settings import Settings
from relax.errors import UsageError
from relax.record.layout import SETTINGS

logger = logging.getLogger(__name__)


def export(argv: list[str]) -> int:
    parser = Parser(
        "relax export", "Writes a run's latest weights as a Hugging Face folder.", "relax export runs/mine mine-hf"
    )
    parser.add_argument("run", metavar="RUN", type=Path, help="A run directory, or one of its checkpoints.")
    parser.add_argument("out", metavar="OUT", type=Path, help="A new or empty folder.")
    arguments = parser.parse_args(argv)
    checkpoint = find_weights(arguments.run)
    export_model(checkpoint.folder, arguments.out)
    logger.info("Exported %s to %s", checkpoint.folder, arguments.out)
    return 0


def _settings_of_source(source: str) -> dict[str, Any]:
    """A run or a checkpoint brings the settings that it was trained with."""
    path = Path(source)
    run_dir = path.resolve().parents[1] if (path / MANIFEST).exists() else path
    if not (run_dir / SETTINGS).exists():
        return {"hf_checkpoint": str(path / "model") if (path / MANIFEST).exists() else source}
    recorded = {name: value for name, (value, _) in read_settings_file(run_dir / SETTINGS).items()}
    model = str(find_weights(path).folder / "model")
    return recorded | {"hf_checkpoint": model, "rollout_backend": "torch", "sglang_urls": []}


def eval(argv: list[str]) -> int:
    parser = Parser(
        "relax eval",
        "Scores a model on --eval-prompt-data, or else on --prompt-data, and prints one JSON object. "
        "It runs one engine in this process, without Ray.",
        "relax eval runs/mine\nrelax eval configs/quickstart.yaml --hf-checkpoint mine-hf",
        usage="%(prog)s [CONFIG.yaml | RUN | MODEL] [FLAGS]",
    )
    parser.add_argument("config", nargs="?", metavar="SOURCE", help="A settings file, a run, a checkpoint or a model.")
    base = None
    if argv and not argv[0].startswith("-") and not (Path(argv[0]).is_file() or argv[0].endswith((".yaml", ".yml"))):
        base, argv = _settings_of_source(argv[0]), argv[1:]
    settings, _ = parse_settings(argv, parser, Settings, base=base)
    if settings.sglang_urls:
        raise UsageError("--sglang-urls cannot be scored here: nothing says which weights those servers hold.")
    if not settings.eval_prompt_data:
        if not settings.prompt_data:
            raise UsageError("there is nothing to score. Give a file of prompts as --eval-prompt-data.")
        settings = settings.model_copy(update={"eval_prompt_data": {"eval": settings.prompt_data}})
    print(json.dumps(asyncio.run(_score(settings))))
    return 0


async def _score(settings: Settings) -> dict[str, float]:
    from relax.backends.factory import make_engine
    from relax.preflight.environment import local_gpus
    from relax.preflight.task import Task
    from relax.rewards.grader import Grader, check_reward
    from relax.rollout.evaluation import describe, evaluate

    task = Task.of(settings)
    sets = task.held_out_prompts()
    for name, prompts in sets.items():
        check_reward(settings.for_evaluation(), prompts.first())
        logger.info("%s: %s", name, prompts.summary())
    gpus = min(local_gpus(), settings.rollout_num_gpus_per_engine)
    engine = make_engine(settings, gpus)
    try:
        with Grader(settings.for_evaluation()) as grader:
            metrics = await evaluate(sets, task.held_out_episodes(engine.generate), grader.score, settings)
    finally:
        await engine.close()
    for name in sets:
        logger.info("%s: %s", name, describe(name, metrics))
    return metrics
