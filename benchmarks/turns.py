"""Runs programs side by side on a shared machine, whose speed can change by a third in minutes."""

import contextlib
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

_TURN_SECONDS = 1.0


def outputs_in_turns(
    command: Sequence[str], folders: Sequence[Path], environment: Mapping[str, str]
) -> list[str]:
    """Runs the command in each folder, one at a time for a second each, and returns what it prints.

    One that has ended keeps its turn. So to each, everything takes `len(folders)` times as long.
    """
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(tempfile.TemporaryFile("w+")) for _ in folders]
        processes = []
        for folder, file in zip(folders, files, strict=True):
            process = subprocess.Popen(command, cwd=folder, env=environment, stdout=file)
            stack.callback(process.kill)
            process.send_signal(signal.SIGSTOP)
            processes.append(process)
        while any(each.poll() is None for each in processes):
            for process in processes:
                process.send_signal(signal.SIGCONT)
                time.sleep(_TURN_SECONDS)
                process.send_signal(signal.SIGSTOP)
        for process, file in zip(processes, files, strict=True):
            if process.returncode:
                raise subprocess.CalledProcessError(process.returncode, command)
            file.seek(0)
        return [file.read() for file in files]
