"""Keeps each task's graded replies as they come, so that a stopped evaluation can go on."""

import json
from dataclasses import dataclass
from pathlib import Path

from larm.common.text_files import whole_json_lines
from larm.evaluation.scores import Line


@dataclass(frozen=True)
class Journal:
    """A file for each rank, with a line for each task. Any number of ranks may continue it."""

    folder: Path

    def read(self) -> dict[str, list[Line]]:
        files = self.folder.glob("*.jsonl")
        return {lines[0]["task_id"]: lines for file in files for lines in whole_json_lines(file)}

    def add(self, rank: int, lines: list[Line]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / f"rank-{rank}.jsonl").open("a") as file:
            file.write("\n" + json.dumps(lines))
