import json
import os
import shutil

import pytest

from relax.backends.export import export_model
from relax.checkpoint.export import find_weights
from relax.checkpoint.identity import identity_of, refuse_changes
from relax.checkpoint.scores import score_scale
from relax.checkpoint.store import CheckpointStore
from relax.config.settings import Settings
from relax.errors import UsageError
from tests.tiny import save_tiny_model


def save(store, step, score=None, **state):
    staged = store.staging()
    (staged / "model").mkdir()
    (staged / "model" / "weights").write_text(f"weights {step}")
    (staged / "optimizer").write_text("moments")
    return store.commit(staged, step, {"cursor": [step, 0.1]} | state, score)


def test_a_failed_save_leaves_the_only_checkpoint_loadable(tmp_path, monkeypatch):
    store = CheckpointStore(tmp_path)
    save(store, 1)

    def full(descriptor):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", full)
        save(store, 2)
    store.prune(keep=1)
    assert store.latest().state == {"cursor": [1, 0.1]}
    assert [path.name for path in store.root.iterdir()] == ["step-000001"]


def test_the_last_few_and_the_best_are_kept(tmp_path):
    store = CheckpointStore(tmp_path)
    for step, score in enumerate([0.1, 0.9, None, 0.5, 0.2, None], 1):
        save(store, step, score)
        store.prune(keep=2)
    assert list(store.folders()) == [6, 5, 2]


def test_scores_of_different_rewards_do_not_compete(tmp_path):
    store, reward = CheckpointStore(tmp_path), tmp_path / "reward.py"
    for step, (top, score) in enumerate([(100, 60), (100, 50), (1, 0.9), (1, 0.8), (1, 0.7)], 1):
        reward.write_text(f"def reward(args, sample):\n    return {top}\n")
        save(store, step, score, score_scale=score_scale(Settings(custom_rm_path=f"{reward}:reward"), ["rows"]))
        store.prune(keep=1)
    assert list(store.folders()) == [5, 3, 1]


DAMAGE = {
    "one byte": lambda folder: (folder / "model" / "weights").write_text("weights 7"),
    "cut short": lambda folder: (folder / "optimizer").write_text("mom"),
    "missing": lambda folder: (folder / "optimizer").unlink(),
    "torn manifest": lambda folder: (folder / "checkpoint.json").write_text("{"),
    "altered state": lambda f: (f / "checkpoint.json").write_text(
        (f / "checkpoint.json").read_text().replace("0.1", "0.2")
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path, damage):
    store = CheckpointStore(tmp_path)
    first, second = save(store, 1), save(store, 2)
    DAMAGE[damage](second)
    assert store.latest().folder == first
    store.set_aside_after(1)
    assert save(store, 2) == store.latest().folder
    assert (store.root / "damaged-step-000002").is_dir()


def test_a_run_with_only_damaged_or_newer_checkpoints_does_not_start_again(tmp_path):
    store = CheckpointStore(tmp_path)
    manifest = save(store, 1) / "checkpoint.json"
    DAMAGE["one byte"](manifest.parent)
    with pytest.raises(UsageError, match=r"no checkpoint is whole.*model/weights"):
        store.latest()
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 2}))
    with pytest.raises(UsageError, match="format version 2"):
        store.latest()


def test_export_takes_the_latest_weights_and_overwrites_nothing(tmp_path):
    store = CheckpointStore(tmp_path)
    with pytest.raises(UsageError, match="holds no checkpoint"):
        find_weights(tmp_path)
    first, _ = save(store, 1), save(store, 2)
    export_model(find_weights(tmp_path).folder, tmp_path / "out")
    with pytest.raises(UsageError, match="not an empty folder"):
        export_model(find_weights(first).folder, tmp_path / "out")
    assert (tmp_path / "out" / "weights").read_text() == "weights 2"


def test_changes_that_would_corrupt_a_run_are_named_and_others_pass(tmp_path):
    for name, seed in (("a", 0), ("b", 1)):
        save_tiny_model(tmp_path / name, seed=seed)
    saved = identity_of(Settings(), tmp_path / "a", None)
    moved = shutil.move(tmp_path / "a", tmp_path / "moved")
    refuse_changes(saved, identity_of(Settings(lr=1, num_rollout=999), moved, moved), tmp_path)
    with pytest.raises(UsageError, match=r"--seed was 1234 and is now 5; --hf-checkpoint was weights"):
        refuse_changes(saved, identity_of(Settings(seed=5), tmp_path / "b", None), tmp_path)
