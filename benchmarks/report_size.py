"""The time and size of the report of a made-up run of 100,000 rollouts, with real KodCode text."""

import tempfile
import time
from pathlib import Path

from benchmarks.common import kodcode_tasks
from larm.reporting.report import write_report
from tests.reporting.made_up import made_up_run


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        run = made_up_run(Path(folder, "run"), steps=3125, tasks=kodcode_tasks())
        started = time.perf_counter()
        report = write_report(run)
        print(f"{time.perf_counter() - started:.1f} s, {report.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
