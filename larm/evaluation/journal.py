"""Keeps each task's graded replies as they come, so that a stopped evaluation can go on."""

import contextlib
import json
from dataclasses import dataclass
from pathlib import Path

from larm.evaluation.scores import Line


@dataclass(frozen=True)
class Journal:
    """A file for each rank, with a line for each task. Any number of ranks may continue it."""

    folder: Path

    def read(self) -> dict[str, list[Line]]:
        done = {}
        for file in self.folder.glob("*.jsonl"):
            for text in file.read_bytes().splitlines():
                with contextlib.suppress(ValueError):  # A kill can leave half a line.
                    lines = json.loads(text)
                    done[lines[0]["task_id"]] = lines
        return done

    def add(self, rank: int, lines: list[Line]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / f"rank-{rank}.jsonl").open("a") as file:
            file.write("\n" + json.dumps(lines))
