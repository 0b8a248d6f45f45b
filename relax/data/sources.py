"""Turns what the user names as data (files, folders, globs and data sets) into the parts to read."""

import contextlib
import glob
import logging
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from relax.config.data import DataSettings
from relax.data import data_sets
from relax.data.files import COMPRESSIONS, DATA_SUFFIXES, data_suffix, open_file
from relax.data.records import Kind, Reading, Records
from relax.data.splits import choose, split_of
from relax.errors import BadRow, UsageError, suggestion
from relax.importing import GIVEN, given

logger = logging.getLogger(__name__)

FILE_SUFFIXES = DATA_SUFFIXES | COMPRESSIONS.keys()
HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
NOT_DATA = re.compile(r"(readme|licen[cs]e|notice|requirements)(\.txt)|dataset_infos?\.json", re.IGNORECASE)
IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff"}


@dataclass(frozen=True)
class Part:
    """One file, one split of a data set, or rows in memory."""

    name: str
    file: Path | None
    folders: tuple[Path, ...]
    """Where a row's relative paths are looked for."""
    data_set: tuple[str, str, str] = ("", "", "")
    """Its name, configuration and split."""

    @contextlib.contextmanager
    def open(self, settings: DataSettings, reading: Reading) -> Iterator[tuple[Kind, Records]]:
        if self.file:
            with open_file(self.file, settings, reading) as opened:
                yield opened
        elif self.name.startswith(GIVEN):
            yield data_sets.read_in_memory(given(self.name), reading)
        else:
            yield "arrow", data_sets.read_data_set(*self.data_set, reading)


def data_error(name: str, problem: object, place: str = "") -> UsageError:
    ending = "" if str(problem).endswith((".", "?")) else "."
    return UsageError(f"{name}{', ' * bool(place)}{place}: {problem}{ending}")


def find_parts(sources: Sequence[str], reading: Reading) -> tuple[list[Part], list[str]]:
    """The parts in sorted order, each once, and the names of the files that belong to another split."""
    parts: dict[object, Part] = {}
    others: list[str] = []
    for source in sources:
        try:
            for part in _parts(source, reading, others):
                parts.setdefault(os.path.realpath(part.file) if part.file else part.name, part)
        except BadRow as problem:
            raise data_error(source, problem) from None
        except OSError as error:
            raise data_error(source, f"cannot read it: {error.strerror}") from None
    ordered = sorted(parts.values(), key=lambda part: part.name)
    named = [source for source in sources if Path(source).is_file() and split_of(Path(source).name) != "train"]
    if named and len(named) < len(ordered) and not reading.held_out:
        logger.warning("Reading %s with the training data, since it is named on its own.", ", ".join(named))
    return ordered, sorted(set(others) - {part.name for part in ordered})


def _file(path: Path, *folders: Path) -> Part:
    return Part(str(path), path, tuple(folder.absolute() for folder in (path.parent, *folders)))


def _parts(source: str, reading: Reading, others: list[str]) -> list[Part]:
    if source.startswith(GIVEN):
        return [Part(source, None, (Path.cwd(),))]
    path = Path(source).expanduser()
    if path.exists() and not path.is_dir():
        return [Part(source, path, (path.absolute().parent,))]
    if not path.exists() and re.search(r"[*?\[]", source):
        return _matches(path, reading, others)
    name, *choices = [source] if path.is_dir() else source.rsplit(":", 2)
    path = Path(name).expanduser()
    config, split = ([""] * 2 + choices)[-2:]
    # `data/train` is a mistyped path if the folder `data` is here, and otherwise a name on the hub.
    on_hub = HUB_NAME.fullmatch(name) and path.suffix.lower() not in FILE_SUFFIXES and not path.parent.exists()
    if not name or not (path.is_dir() or on_hub):
        beside = [file.name for file in path.parent.iterdir()] if path.parent.is_dir() else []
        raise BadRow(f"there is no such file or folder.{suggestion(path.name, set(beside) - {path.name})}")
    if path.is_dir() and reading.version > 1 and (files := _plain_files(path / config, path)):
        return [_file(file, path, path.absolute().parent) for file in _of_split(files, path, split, reading, others)]
    name, folders = str(path) if path.is_dir() else name, (path.absolute().parent, path.absolute())
    if stored := data_sets.text_files(name, config, split, reading):
        names = (str(file) if path.is_dir() else f"{source} (file {n:05d})" for n, file in enumerate(stored, 1))
        return [Part(shown, file, folders) for shown, file in zip(names, stored, strict=True)]
    return [Part(source, None, folders, (name, config, split))]


def _is_data(path: Path) -> bool:
    # Office keeps a lock file, whose name starts with ~$, beside one that is open.
    return data_suffix(path) in DATA_SUFFIXES and not (NOT_DATA.fullmatch(path.name) or path.name.startswith("~$"))


def _plain_files(folder: Path, root: Path) -> list[Path]:
    """The data files in and below a folder. Empty if the folder is a data set that declares its own contents."""
    card = root / "README.md"
    if data_sets.is_saved(root) or (card.is_file() and re.match(rb"(?s)---\s(.*?\n)?configs:", card.read_bytes())):
        return []
    found = [Path(name) for name in glob.glob(f"{glob.escape(str(folder))}/**", recursive=True)]  # noqa: PTH207
    found = [path for path in found if not path.is_dir() and "__MACOSX" not in path.parts]
    files = list(filter(_is_data, found))
    has_images = any(path.suffix.lower() in IMAGE_SUFFIXES for path in found)
    return [] if has_images and all(path.stem == "metadata" for path in files) else files


def _of_split(files: list[Path], root: Path, split: str, reading: Reading, others: list[str]) -> list[Path]:
    """Only the part of a path below `root` says what split it is."""
    by_name = {str(file.relative_to(root)): file for file in sorted(files)}
    chosen = [by_name.pop(name) for name in choose(list(by_name), split, reading.held_out)]
    others += map(str, by_name.values())
    return chosen


def _matches(pattern: Path, reading: Reading, others: list[str]) -> list[Part]:
    fixed = next(parent for parent in pattern.parents if not re.search(r"[*?\[]", str(parent)))
    found = [Path(name) for name in glob.glob(str(pattern), recursive=True)]  # noqa: PTH207
    files = {file for path in found for file in (_plain_files(path, path) if path.is_dir() else [path])}
    if not (files := set(filter(_is_data, files)) or files):
        raise BadRow("no file matches this pattern")
    if split_of(str(pattern.relative_to(fixed))) != "train":  # The pattern itself asks for held-out files.
        return list(map(_file, files))
    return list(map(_file, _of_split(list(files), fixed, "", reading, others)))
