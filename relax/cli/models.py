"""`relax eval` and `relax export`."""

import asyncio
import json
import logging
import tempfile
from pathlib import Path
from typing import Any

from relax.backends.export import MERGED, base_folder, export_model, is_adapter, recorded_base
from relax.checkpoint.export import find_weights
from relax.checkpoint.store import MANIFEST
from relax.config.files import read_settings_file
from relax.config.flags import Parser, parse_settings
from relax.config.settings import Settings
from relax.config.sources import paths_of
from relax.errors import UsageError
from relax.preflight.checks import check_evaluation
from relax.record.layout import SETTINGS
from relax.rollout.evaluation import describe
from relax.runtime.local import LocalRuntime
from relax.training.wiring import evaluator

logger = logging.getLogger(__name__)


def export(argv: list[str]) -> int:
    parser = Parser(
        "relax export",
        "Writes a run's latest weights as a Hugging Face folder. A LoRA adapter is merged into its model.",
        "relax export runs/mine mine-hf",
    )
    parser.add_argument("run", metavar="RUN", type=Path, help="A run directory, or one of its checkpoints.")
    parser.add_argument("out", metavar="OUT", type=Path, help="A new or empty folder.")
    parser.add_argument("--hf-checkpoint", metavar="MODEL", help="Where an adapter's model is, if it has moved.")
    parser.add_argument("--trust-remote-code", action="store_true", help="Run the code that an adapter's model ships.")
    parser.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), help="Default: that of the checkpoint.")
    arguments = parser.parse_args(argv)
    checkpoint = find_weights(arguments.run)
    export_model(
        checkpoint.folder, arguments.out, arguments.hf_checkpoint, arguments.trust_remote_code, arguments.dtype
    )
    logger.info("Exported %s to %s", checkpoint.folder, arguments.out)
    return 0


def _settings_of_source(source: str) -> dict[str, Any]:
    """A run or a checkpoint brings the settings that it was trained with."""
    path, recorded = Path(source), {}
    run_dir = path.resolve().parents[1] if (path / MANIFEST).exists() else path
    if (run_dir / SETTINGS).exists():
        recorded = {name: value for name, (value, _) in read_settings_file(run_dir / SETTINGS).items()}
    elif not (path / MANIFEST).exists():
        return {"hf_checkpoint": source}
    model = find_weights(path).folder / "model"
    start = recorded_base(model.parent) if is_adapter(model.parent) else recorded.get("hf_checkpoint")
    recorded |= {"ref_load": recorded.get("ref_load") or start}
    whole = MERGED | {"optimizer_in_backward": False}
    return recorded | whole | {"hf_checkpoint": str(model), "rollout_backend": "torch", "sglang_urls": []}


def _with_adapter_merged(settings: Settings, lora_base: str | None, scratch: Path) -> Settings:
    model = Path(settings.hf_checkpoint)
    checkpoint = model.parent
    if not (model.name == "model" and (checkpoint / MANIFEST).exists() and is_adapter(checkpoint)):
        if lora_base:
            raise UsageError(f"--lora-base is for a LoRA run, and {settings.hf_checkpoint} is no adapter.")
        return settings
    base = str(base_folder(checkpoint, lora_base, "--lora-base"))
    export_model(checkpoint, scratch / "merged", base, settings.trust_remote_code)
    reference = base if settings.ref_load == recorded_base(checkpoint) else settings.ref_load
    return settings.replace(hf_checkpoint=str(scratch / "merged"), ref_load=reference)


def _training_data(settings: Settings) -> dict[str, Any]:
    """As held-out sets. Several sources are scored apart, each under its name or its path."""
    if settings.sources:
        return {source.name: {"path": source.path} for source in settings.sources}
    paths = paths_of(settings.prompt_data)
    return {path: path for path in paths} if len(paths) > 1 else {"eval": paths[0] if paths else {}}


def eval(argv: list[str]) -> int:
    parser = Parser(
        "relax eval",
        "Scores a model on --eval-prompt-data, or else on --prompt-data, and prints one JSON object. It runs in this "
        "process, without Ray. Under sft, dpo or reward it gives that algorithm's loss, unless a reward is named.",
        "relax eval runs/mine\nrelax eval configs/quickstart.yaml --hf-checkpoint mine-hf",
        usage="%(prog)s [CONFIG.yaml | RUN | MODEL] [FLAGS]",
    )
    parser.add_argument("config", nargs="?", metavar="SOURCE", help="A settings file, a run, a checkpoint or a model.")
    parser.add_argument("--lora-base", metavar="MODEL", help="Where an adapter's model is, if it has moved.")
    with tempfile.TemporaryDirectory() as scratch:
        base = None
        if (
            argv
            and not argv[0].startswith("-")
            and not (Path(argv[0]).is_file() or argv[0].endswith((".yaml", ".yml")))
        ):
            base, argv = _settings_of_source(argv[0]), argv[1:]
        settings, arguments = parse_settings(argv, parser, Settings, base=base)
        if settings.sglang_urls:
            raise UsageError("--sglang-urls cannot be scored here: nothing says which weights those servers hold.")
        if not settings.eval_prompt_data:
            if not (settings.prompt_data or settings.has_own_tasks):
                raise UsageError("there is nothing to score. Give a file of prompts as --eval-prompt-data.")
            settings = settings.replace(eval_prompt_data=_training_data(settings))
        if not (settings.algorithm_spec.use_rollout or settings.algorithm_spec.trains_scorer) and any(
            each.reward_terms() for each in settings.by_held_out_set().values()
        ):
            settings = settings.replace(algorithm="grpo")
        metrics = asyncio.run(_score(_with_adapter_merged(settings, arguments.lora_base, Path(scratch))))

    for name in settings.eval_prompt_data:
        logger.info("%s: %s", name, describe(name, metrics))
    print(json.dumps(metrics))
    return 0


async def _score(settings: Settings) -> dict[str, float]:
    task, sets, layout = check_evaluation(settings)
    runtime = LocalRuntime(task.settings, layout)
    async with runtime.opened():
        with evaluator(task.settings, task, sets, runtime) as evaluate:
            await runtime.start()
            return (await evaluate()).metrics
