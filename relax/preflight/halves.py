"""Checks a job that runs only its rollouts, or only its trainer."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from relax.config.settings import Settings
from relax.errors import UsageError
from relax.preflight.folders import refuse_unwritable_folder
from relax.record.layout import read_manifest
from relax.training.plan import Report
from relax.training.resuming import checkpoint_to_resume
from relax.training.saved_batches import files_to_load, files_to_save, load_batch

HALVES = {"debug_rollout_only": "a run of --debug-rollout-only", "debug_train_only": "a run of --debug-train-only"}


def _kind(settings: Mapping[str, Any]) -> str:
    return next((kind for name, kind in HALVES.items() if settings.get(name)), "a whole run")


def check_halves(s: Settings) -> None:
    if not s.algorithm_spec.use_rollout and (s.debug_rollout_only or s.debug_train_only or s.save_debug_rollout_data):
        raise UsageError(f"{s.algorithm} has no rollouts to run, save or load. Leave the --debug flags out.")
    if s.debug_train_only and s.save_debug_rollout_data:
        raise UsageError("--save-debug-rollout-data has nothing to save under --debug-train-only. Leave it out.")
    if s.debug_rollout_only and s.sft_warmup_steps:
        raise UsageError("--debug-rollout-only has no trainer for the warm-up. Pass --sft-warmup-steps 0.")
    if s.debug_rollout_only and s.sglang_urls:
        raise UsageError(
            "--debug-rollout-only has no trainer to give the servers of --sglang-urls their weights, and they may hold "
            "an earlier run's. Leave --sglang-urls out."
        )


def check_half_files(settings: Settings, run_dir: Path, config: Any) -> Report:
    """A run of another kind in the same folder would withdraw the steps that are recorded there."""
    recorded = (read_manifest(run_dir) or {}).get("settings")
    if recorded and (theirs := _kind(recorded)) != (ours := _kind(dict(settings))):
        raise UsageError(f"{run_dir} holds {theirs}, and this is {ours}. Give it a --run-dir of its own.")
    if settings.debug_train_only:
        return [("Batches", _check_saved(settings, run_dir, config))]
    if settings.debug_rollout_only and (checkpoint := checkpoint_to_resume(settings, run_dir)):
        raise UsageError(
            f"--debug-rollout-only has no trainer to load {checkpoint.folder}. To sample from it, leave --load out, "
            "and give its exported model as --hf-checkpoint."
        )
    if not (files := files_to_save(settings, run_dir)):
        return []
    refuse_unwritable_folder(files.of(1).parent, "--save-debug-rollout-data")
    return [("Batches", f"saved as {files.of(1)}, and so on")]


def _check_saved(settings: Settings, run_dir: Path, config: Any) -> str:
    files, checkpoint = files_to_load(settings), checkpoint_to_resume(settings, run_dir)
    steps = range((checkpoint.step if checkpoint else 0) + 1, settings.num_rollout + 1)
    if missing := next((step for step in steps if not files.of(step).is_file()), None):
        fewer = f" For the steps before it, pass --num-rollout {missing - 1}." * (missing > steps[0])
        raise UsageError(f"--load-debug-rollout-data has no batch for step {missing}: {files.of(missing)}.{fewer}")
    if steps:
        load_batch(files, steps[0], settings, config)
    return f"loaded from {files.name}{', the same one for every step' * files.is_one_file}"
