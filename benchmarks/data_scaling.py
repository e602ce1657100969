"""`larm data` on 10,000 to 100,000 KodCode-sized rows, and verification on 10,000."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow.parquet

from benchmarks.common import KODCODE

COLUMNS = ["question_id", "question", "solution", "test", "test_info"]


def write_rows(path: Path, count: int) -> None:
    """Real rows again and again, each made new, so that no verdict or finding is reused.

    Each real row's descendants are near copies, which is the hard case for deduplication.
    """
    real = pyarrow.parquet.read_table(KODCODE, columns=COLUMNS).to_pylist()
    shuffle = random.Random(0).sample
    with path.open("w") as file:
        for number in range(count):
            row = real[number % len(real)]
            words = row["question"].split(" ")
            changes = {
                "question_id": f"{number}_I",
                "question": " ".join(shuffle(words, len(words))),
                "solution": f"{row['solution']}\n# {number}",
                "test": f"{row['test']}\n# {number}",
            }
            file.write(json.dumps(row | changes) + "\n")


def build(count: int, verify: bool) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_rows(Path(folder, "rows.jsonl"), count)
        settings = [f"data.source={folder}/rows.jsonl", f"output_dir={folder}/built"]
        command = [sys.executable, "-m", "larm", "data", *settings, f"data.verify={verify}"]
        started = time.perf_counter()
        process = subprocess.Popen(
            command, env=os.environ | {"LARM_CACHE": folder}, stdout=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        assert status == 0
    print(
        f"{count} rows{', verified' if verify else ''}: {seconds:.1f} s, "
        f"{1000 * seconds / count:.2f} ms a row, peak {usage.ru_maxrss * 1024 / 1e9:.2f} GB",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="*", default=[10_000, 30_000, 100_000])
    parser.add_argument("--verify", type=int, default=10_000, help="rows; 0 for none")
    args = parser.parse_args()
    for count in args.rows:
        build(count, verify=False)
    if args.verify:
        build(args.verify, verify=True)


if __name__ == "__main__":
    main()
