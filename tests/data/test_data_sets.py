import json
import sys

import pytest

from relax.config.data import DataSettings
from relax.data.rows import Rows
from relax.errors import UsageError

datasets = pytest.importorskip("datasets")


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.chdir(tmp_path)


def labels(source):
    return [row.label for row in Rows(str(source), DataSettings())]


def split(*labels):
    return datasets.Dataset.from_list([{"prompt": "q", "label": label} for label in labels])


def test_saved_data_sets_and_their_splits(tmp_path):
    split("a", "b", "c").select([2, 0]).save_to_disk("one")
    datasets.DatasetDict(train=split("a"), test=split("b")).save_to_disk("two")
    assert labels("one") == ["c", "a"]
    assert labels("two") == ["a"]
    assert labels(f"{tmp_path}/two:test") == ["b"]
    with pytest.raises(UsageError, match=r"no split 'dev'.*train, test"):
        labels("two:dev")


def test_a_repository_with_configurations(tmp_path):
    (folder := tmp_path / "repo").mkdir()
    configs = [{"config_name": name, "data_files": [{"split": "test", "path": f"{name}.jsonl"}]} for name in "xy"]
    (folder / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    for name in "xy":
        (folder / f"{name}.jsonl").write_text(json.dumps({"prompt": "q", "label": name}))
    assert labels("repo:y:test") == ["y"]
    with pytest.raises(UsageError, match=r"NAME\[:CONFIG\]:SPLIT.*\n?.*\['x', 'y'\]"):
        labels("repo")


def test_labels_in_a_folder_of_csv_files_stay_text(tmp_path):
    (tmp_path / "sheets").mkdir()
    (tmp_path / "sheets/train.csv").write_text("prompt,label\nq,007\nq,1.50\nq,None\n")
    assert labels("sheets") == ["007", "1.50", "None"]


def test_a_name_is_looked_up_with_its_configuration(monkeypatch):
    hub = {("owner/sums", "main"): datasets.DatasetDict(train=split("a"), test=split("b"))}
    monkeypatch.setattr(datasets, "load_dataset", lambda name, config: hub[name, config])
    assert labels("owner/sums:main:test") == ["b"]


def test_what_cannot_be_loaded_is_explained(tmp_path, monkeypatch):
    (tmp_path / "empty").mkdir()
    with pytest.raises(UsageError, match="empty: cannot load it as a Hugging Face data set"):
        labels("empty")
    with pytest.raises(UsageError, match="there is no such file, and it does not load as a Hugging Face data set"):
        labels("owner/absent")
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(UsageError, match=r"relax-rl\[datasets\]"):
        labels("owner/absent")
    with pytest.raises(UsageError, match="no such file or folder"):
        labels("owner/train.jsonl")


def test_a_data_set_that_declares_its_files_keeps_their_values_and_its_test_split_out_of_training(tmp_path):
    (tmp_path / "repo").mkdir()
    configs = [{"config_name": "default", "data_files": [{"split": "test", "path": "x.jsonl"}]}]
    (tmp_path / "repo/README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    (tmp_path / "repo/x.jsonl").write_text(json.dumps({"prompt": "q", "label": "2024-01-15"}))
    assert labels("repo:test") == ["2024-01-15"]
    with pytest.raises(UsageError, match=r"only held-out data \(test\).*add :test"):
        labels("repo")
