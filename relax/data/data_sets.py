"""Reads Hugging Face data sets: those on the hub, saved ones, and folders that declare their configurations."""

import contextlib
import copy
from collections.abc import Collection
from pathlib import Path
from typing import Any

from relax.data.records import Kind, Reading, Records
from relax.data.splits import choose
from relax.errors import BadRow


def is_saved(folder: Path) -> bool:
    return (folder / "dataset_dict.json").exists() or ((folder / "state.json").exists() and any(folder.glob("*.arrow")))


def _library() -> Any:
    try:
        import datasets
    except ImportError:
        raise BadRow("a Hugging Face data set needs the datasets extra: pip install 'relax-rl[datasets]'") from None
    return datasets


def _split(splits: Collection[str], split: str, reading: Reading) -> str:
    names = list(map(str, splits))
    if not split and reading.version == 1:
        split = names[0] if len(names) == 1 else "train"
    elif not split:
        candidates = choose(names, "", reading.held_out)
        split = candidates[0] if len(candidates) == 1 else "test" if reading.held_out else "train"
    if split not in names:
        raise BadRow(f"there is no split {split!r}. Add one of these after a colon: {', '.join(names)}")
    return split


def text_files(name: str, config: str, split: str, reading: Reading) -> list[Path] | None:
    """The JSON or CSV files of a split, downloaded if need be. None if it is stored otherwise, or cannot be found.

    The `datasets` library would infer column types, and turn "007" into 7 and "2024-01-15" into a timestamp.
    """
    datasets, builder = _library(), None
    if reading.version > 1 and not is_saved(Path(name)):
        with contextlib.suppress(Exception):  # `read_data_set` reports the error later.
            builder = datasets.load_dataset_builder(name, config or None)
    if not builder or builder.name not in ("json", "csv") or getattr(builder.config, "field", None):
        return None
    files = builder.config.data_files[_split(builder.config.data_files, split, reading)]
    try:
        return list(map(Path, datasets.DownloadManager().download(sorted(files))))
    except Exception as error:
        raise BadRow(f"cannot download its files: {error}") from None


def read_data_set(name: str, config: str, split: str, reading: Reading) -> Records:
    from relax.data.arrow_files import BATCH_ROWS, records_of

    datasets = _library()
    try:
        loaded = datasets.load_from_disk(name) if is_saved(Path(name)) else _load(datasets, name, config or None)
    except Exception as error:  # The library, the hub's client and Arrow each have their own exceptions.
        reason = str(error.__cause__ or error).strip().partition("\n\n")[0]
        what = "cannot load it as" if Path(name).is_dir() else "there is no such file, and it does not load as"
        raise BadRow(f"{what} a Hugging Face data set (NAME[:CONFIG]:SPLIT): {reason}") from None
    if isinstance(loaded, dict):
        loaded = loaded[_split(loaded, split, reading)]
    elif split:
        _split([loaded.split or "train"], split, reading)
    # The Arrow format leaves images and audio undecoded, whatever format the set was saved with.
    yield from records_of(loaded.with_format("arrow").iter(BATCH_ROWS), reading)


def read_in_memory(rows: Any, reading: Reading) -> tuple[Kind, Records]:
    """A `datasets.Dataset` or `DatasetDict`, a data frame, or any iterable of dicts."""
    import pyarrow

    from relax.data.arrow_files import BATCH_ROWS, records_of

    if isinstance(rows, dict):
        if not all(hasattr(split, "features") for split in rows.values()):
            raise BadRow("this is a dict. Give a list with one dict for each row")
        rows = rows[_split(rows, "", reading)]
    if hasattr(rows, "with_format") and getattr(rows, "format", {}).get("type") != "custom":  # It has no transform.
        return "arrow", records_of(rows.with_format("arrow").iter(BATCH_ROWS), reading)
    if hasattr(rows, "__arrow_c_stream__"):
        return "arrow", records_of(pyarrow.table(rows).to_batches(BATCH_ROWS), reading)
    return "json", enumerate(map(copy.deepcopy, rows), 1)


def _load(datasets: Any, name: str, config: str | None) -> Any:
    loaded = datasets.load_dataset(name, config)
    first = next(iter(loaded.values()))
    if first.info.builder_name != "csv":
        return loaded
    text = datasets.Features({column: datasets.Value("string") for column in first.column_names})
    return datasets.load_dataset(name, config, features=text, keep_default_na=False)
