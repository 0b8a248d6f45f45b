"""A run reads its rows, and uses the chat template, as it did when it began."""

import json
import shutil
from pathlib import Path

import datasets
import pytest

from relax.checkpoint.store import CheckpointStore
from relax.config.data import DataSettings
from relax.config.settings import Settings
from relax.data.records import Reading
from relax.data.rows import Rows
from relax.errors import UsageError
from relax.preflight.checks import preflight

ROWS = Path(__file__).parents[1] / "data/rows"
# As Relax 0.1.0 gave them. Today each of these sources gives other rows, or is refused.
FINGERPRINTS = [
    ("small.jsonl", "prompts", {}, "1-811af0c76fed8fdd1547320ca21bc6ba"),
    ("f32.parquet", "prompts", {}, "1-c6a0e533ff5a992ab169b774d05ae39a"),
    ("listlabel.csv", "prompts", {}, "1-7d11ad9791c8f0867fa1a41c8934307d"),
    ("meta_pd.csv", "prompts", {}, "1-12c9be82d52602abdc99e41824dba603"),
    ("cutchat.csv", "prompts", {}, "1-d0c1509df0fae92187f0349a4fdaf140"),
    ("quotes.tsv", "prompts", {}, "1-a5caed3eae3df4504e121487f5ce4270"),
    ("named", "prompts", {}, "1-81ac8ce0d496d369a88b1d00b796e7bd"),
    ("dates", "prompts", {}, "1-ab90563ddeede079e4f7b87d2d95eed1"),
    ("mixlab", "prompts", {}, "1-2bcf10e9df9257b0443647b09bc81241"),
    ("onlytest", "prompts", {}, "1-81ac8ce0d496d369a88b1d00b796e7bd"),
    ("sharegpt.jsonl", "demonstrations", {}, "1-30f98dce011a143ba74c7f88ac0e5d0f"),
    ("sharegpt_call.jsonl", "demonstrations", {}, "1-3e2dbc2445f254f9b34fbfe3a4ba4a4b"),
    ("tools.parquet", "demonstrations", {"tool_key": "tools"}, "1-16e9c861516083937202431de5c6eb05"),
    (
        "alpaca.jsonl",
        "demonstrations",
        {"input_key": "instruction", "label_key": "output"},
        "1-5a59d935ef7f4400ab0e27b80073efb3",
    ),
]


@pytest.mark.parametrize(("source", "schema", "options", "fingerprint"), FINGERPRINTS, ids=[f[0] for f in FINGERPRINTS])
def test_version_1_gives_the_rows_of_the_first_release(source, schema, options, fingerprint, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    assert Rows(str(ROWS / source), DataSettings(**options), (schema,), Reading(1)).fingerprint == fingerprint


def test_a_run_of_the_first_release_resumes_with_its_own_labels_and_raw_prompts(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("0.1.0"), tmp_path / "release"))
    store = CheckpointStore(Path("grpo"))
    old = store.latest()
    old.state["supply"]["stream"] |= {"fingerprint": FINGERPRINTS[0][3], "position": 0}
    (old.folder / "checkpoint.json").unlink()
    store.commit(old.folder.rename(store.root / "staged"), old.step, old.state)

    def plan(data=ROWS / "small.jsonl", **options):
        sizes = {"rollout_batch_size": 2, "n_samples_per_prompt": 4, "rollout_max_response_len": 4}
        job = {"hf_checkpoint": "model", "rm_type": "exact", "rollout_shuffle": True, "prompt_data": str(data)}
        return preflight(Settings(**sizes, **job, **options))

    for resumed in (plan(run_dir="grpo"), plan(run_dir="next", load="grpo")):
        row = resumed.prompts.first()
        assert (resumed.checkpoint_to_resume().step, row.label, len(row.tokens)) == (2, "1e-05", 1)
        assert resumed.settings.apply_chat_template is False
    fresh = plan(run_dir="fresh")
    assert fresh.prompts.first().label == "0.00001"
    assert fresh.task.tokenizer.decode(fresh.prompts.first().tokens).startswith("<|im_start|>system\nHm.")
    Path("other.jsonl").write_text(json.dumps({"prompt": "q", "label": 0.00002}))
    with pytest.raises(UsageError, match="are not those that the checkpoint was trained on"):
        plan("other.jsonl", run_dir="grpo").checkpoint_to_resume()
