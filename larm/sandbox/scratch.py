"""Measuring and emptying a folder that hostile code has written to."""

import itertools
import os
import stat
from pathlib import Path

_MAX_ENTRIES = 10_000


def bytes_used(folder: Path) -> float:
    """Infinite where there are too many files, or where part of the folder cannot be read."""
    total, entries, pending = 0, 0, [os.fspath(folder)]
    while pending:
        try:
            with os.scandir(pending.pop()) as listing:
                for entry in listing:
                    entries += 1
                    if entries > _MAX_ENTRIES:
                        return float("inf")
                    status = entry.stat(follow_symlinks=False)
                    total += status.st_blocks * 512
                    if stat.S_ISDIR(status.st_mode):
                        pending.append(entry.path)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError:
            return float("inf")
    return total


def empty(folder: Path) -> None:
    """Remove all that is inside. Nested folders are moved up first, so no depth is too great."""
    names = os.listdir(folder)
    taken = set(names)
    spare_names = (name for name in map(str, itertools.count()) if name not in taken)
    while names:
        path = folder / names.pop()
        if not _is_folder(path):
            path.unlink()
            continue
        path.chmod(0o700)
        for child in list(path.iterdir()):
            if _is_folder(child):
                child.chmod(0o700)
                names.append(next(spare_names))
                child.rename(folder / names[-1])
            else:
                child.unlink()
        path.rmdir()


def _is_folder(path: Path) -> bool:
    return stat.S_ISDIR(path.lstat().st_mode)
