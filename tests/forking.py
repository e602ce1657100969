"""Processes forked from one that has already imported torch, which saves each some 7 seconds.

They share a hash seed with each other, but not with the tests, and import larm for themselves.
"""

import atexit
import contextlib
import multiprocessing
import multiprocessing.connection
import os
import runpy
import socket
import sys
import tempfile
import time
from pathlib import Path
from subprocess import CompletedProcess

ROOT = Path(__file__).parents[1]

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.preloaded"])


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return str(free.getsockname()[1])


class ForkedJob:
    """Runs `python -m MODULE WORDS`. Several ranks get the variables that torchrun would set."""

    def __init__(self, *words, ranks=1, cwd=ROOT, module="larm", **environment):
        self._words = [module, *map(str, words)]
        self._folder = tempfile.TemporaryDirectory()
        self._outputs = [Path(self._folder.name, name) for name in ("stdout", "stderr")]
        self.processes = []
        for variables in _variables_of_ranks(ranks):
            arguments = (self._words, cwd, os.environ | variables | environment, self._outputs)
            self.processes.append(_context.Process(target=_run, args=arguments))
            with contextlib.chdir(ROOT):  # The first start looks for `tests.preloaded` here.
                self.processes[-1].start()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.kill()
        self._folder.cleanup()

    def is_running(self):
        return all(process.is_alive() for process in self.processes)

    def kill(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()

    def wait(self, seconds=300):
        """As under torchrun, the first rank to fail ends the others, and gives the status."""
        deadline, status = time.monotonic() + seconds, 0
        running = {process.sentinel: process for process in self.processes}
        while running:
            ended = multiprocessing.connection.wait(running, deadline - time.monotonic())
            assert ended, f"Still running after {seconds} s:\n{self._outputs[1].read_text()}"
            (process := running.pop(ended[0])).join()
            if process.exitcode and not status:
                status = process.exitcode
                for other in running.values():
                    other.terminate()
        return CompletedProcess(self._words, status, *(file.read_text() for file in self._outputs))


def _variables_of_ranks(ranks):
    if ranks == 1:
        return [{}]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "TORCHELASTIC_RUN_ID": "none"}
    shared |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks), "OMP_NUM_THREADS": "1"}
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]


def _run(words, cwd, environment, outputs):
    for descriptor, path in enumerate(outputs, start=1):
        with path.open("a") as file:
            os.dup2(file.fileno(), descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    # Ranks that drew the same numbers by inheritance would hide a missing seed.
    sys.modules["numpy"].random.seed()
    sys.modules["torch"].seed()
    if "ACCELERATE_USE_FSDP" in environment:
        _give_gloo_one_thread()
    sys.argv = words
    try:
        runpy.run_module(words[0], run_name="__main__", alter_sys=True)
    finally:
        atexit._run_exitfuncs()  # multiprocessing would skip them.


def _give_gloo_one_thread():
    """In PyTorch 2.13, gloo's two threads write the last collective's name without a lock.

    That can corrupt the heap if the name is long, as is that of the gather for FSDP2's checkpoints.
    """
    c10d = sys.modules["torch.distributed.distributed_c10d"]

    class OneThread(c10d.ProcessGroupGloo):
        def __init__(self, store, rank, size, timeout):
            options = self._Options()
            options._threads, options._timeout = 1, timeout
            options._devices = [self.create_device(hostname="127.0.0.1")]
            super().__init__(store, rank, size, options)

    c10d.ProcessGroupGloo = OneThread
