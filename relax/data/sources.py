"""Finds what a data source is, and reads its records with the right reader."""

import contextlib
import gzip
import logging
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from relax.data.csv_files import read_csv
from relax.data.json_files import read_json
from relax.data.records import BadRow, Records
from relax.data.text import open_text
from relax.errors import suggestion

logger = logging.getLogger(__name__)

JSON_SUFFIXES = {".jsonl", ".json", ".ndjson"}
CSV_SUFFIXES = {".csv", ".tsv"}
FILE_SUFFIXES = JSON_SUFFIXES | CSV_SUFFIXES | {".parquet", ".txt", ".gz", ".xlsx", ".xls", ".arrow"}
HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
BATCH_ROWS = 256


@contextlib.contextmanager
def open_source(source: str, input_key: str) -> Iterator[tuple[str, Records]]:
    """Gives the word for a place in the source ("line" or "row") and its records."""
    path = Path(source).expanduser()
    try:
        with contextlib.ExitStack() as stack:
            if path.is_dir() or not path.exists():
                yield "row", _read_data_set(source)
                return
            file = _seekable(stack.enter_context(path.open("rb")), stack)
            if _starts_with(file, b"\x1f\x8b"):
                file = _copied(stack.enter_context(gzip.open(file)), stack)
            suffix = Path(path.name.lower().removesuffix(".gz")).suffix
            if _starts_with(file, b"version https://git-lfs"):
                raise BadRow("this is a Git LFS pointer, not the data. Run git lfs pull")
            if _starts_with(file, b"PAR1") or suffix == ".parquet":
                yield "row", _read_parquet(file)
            elif _starts_with(file, (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
                raise BadRow("this is a workbook or a zip archive. Save the sheet as CSV, or unpack the archive")
            else:
                text = stack.enter_context(open_text(file, source))
                looks_like_json = re.match(r'\s*(\[\s*)?\{\s*"', text.read(4096))
                text.seek(0)
                is_json = looks_like_json or suffix in JSON_SUFFIXES
                yield "line", read_json(text) if is_json else read_csv(text, input_key)
    except (OSError, EOFError, zlib.error) as error:
        raise BadRow(f"cannot read it: {getattr(error, 'strerror', None) or error}") from None


def _starts_with(file: IO[bytes], marks: bytes | tuple[bytes, ...]) -> bool:
    head = file.read(32)
    file.seek(0)
    return head.startswith(marks)


def _seekable(file: IO[bytes], stack: contextlib.ExitStack) -> IO[bytes]:
    return file if file.seekable() else _copied(file, stack)


def _copied(file: Any, stack: contextlib.ExitStack) -> IO[bytes]:
    copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(file, copy)
    copy.seek(0)
    return copy


def _read_parquet(file: IO[bytes]) -> Records:
    import pyarrow
    import pyarrow.parquet

    try:
        parquet = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        batches = parquet.iter_batches(BATCH_ROWS, use_threads=False)
        yield from enumerate((record for batch in batches for record in batch.to_pylist()), 1)
    except (pyarrow.ArrowException, ValueError, OverflowError) as error:
        raise BadRow(f"not a readable Parquet file: {error}") from None


def _read_data_set(source: str) -> Records:
    """A Hugging Face data set, given as NAME, NAME:SPLIT or NAME:CONFIG:SPLIT. NAME may be a folder."""
    name, *choices = [source] if Path(source).expanduser().is_dir() else source.rsplit(":", 2)
    path = Path(name).expanduser()
    # `data/train` is a mistyped path if the folder `data` is here, and otherwise a name on the hub.
    on_hub = HUB_NAME.fullmatch(name) and path.suffix.lower() not in FILE_SUFFIXES and not path.parent.exists()
    if not name or not (path.is_dir() or on_hub):
        beside = [file.name for file in path.parent.iterdir()] if path.parent.is_dir() else []
        hint = suggestion(path.name, set(beside) - {path.name})
        raise BadRow(f"there is no such file or folder.{hint}")
    config, split = ([""] * 2 + choices)[-2:]
    try:
        import datasets
    except ImportError:
        raise BadRow("a Hugging Face data set needs the datasets extra: pip install 'relax-rl[datasets]'") from None
    try:
        if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
            loaded = datasets.load_from_disk(str(path))
        else:
            loaded = _load_data_set(datasets, str(path) if path.is_dir() else name, config or None)
    except Exception as error:  # The library, the hub's client and Arrow each raise their own kinds.
        reason = str(error.__cause__ or error).strip().partition("\n\n")[0]
        what = "cannot load it as" if path.is_dir() else "there is no such file, and it does not load as"
        raise BadRow(f"{what} a Hugging Face data set (NAME[:CONFIG]:SPLIT): {reason}") from None
    splits = loaded if isinstance(loaded, dict) else {str(loaded.split or "train"): loaded}
    if not split:
        split = next(iter(splits)) if len(splits) == 1 else "train"
        if len(splits) > 1 and split in splits:
            logger.info("%s has the splits %s. Reading train; add :SPLIT for another.", source, ", ".join(splits))
    if split not in splits:
        raise BadRow(f"there is no split {split!r}. Add one of these after a colon: {', '.join(splits)}")
    # The Arrow format leaves images and audio undecoded, whatever format the set was saved with.
    batches = splits[split].with_format("arrow").iter(BATCH_ROWS)
    yield from enumerate((record for batch in batches for record in batch.to_pylist()), 1)


def _load_data_set(datasets: Any, name: str, config: str | None) -> Any:
    loaded = datasets.load_dataset(name, config)
    first = next(iter(loaded.values()))
    if first.info.builder_name != "csv":
        return loaded
    # The library has guessed the types of the columns, and made 7 of "007" and a null of "None".
    text = datasets.Features({column: datasets.Value("string") for column in first.column_names})
    return datasets.load_dataset(name, config, features=text, keep_default_na=False)
