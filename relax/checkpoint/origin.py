"""Tells a folder that a run wrote in this place from a copy of it, which may have come from anyone."""

from pathlib import Path

FILE = ".origin"


def make_marked(folder: Path) -> None:
    """Creates the folder, and notes its inode in it. A copy or an unpacked archive gets another."""
    folder.mkdir(parents=True)
    (folder / FILE).write_text(str(folder.stat().st_ino))


def is_original(folder: Path) -> bool:
    try:
        return (folder / FILE).read_bytes() == b"%d" % folder.stat().st_ino
    except OSError:
        return False
