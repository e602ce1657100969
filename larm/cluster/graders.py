"""A sandbox whose workers are spread over a Ray cluster's nodes."""

import functools
import queue
import threading
from typing import Any

import ray

from larm import __version__
from larm.cluster import connection
from larm.common.config import Config, SandboxConfig
from larm.common.errors import SandboxError, UserError
from larm.common.logging import logger
from larm.common.records import Status, Verdict
from larm.sandbox.job import Job
from larm.sandbox.pool import Sandbox
from larm.sandbox.probes import try_guards

# One job runs while the next is on its way.
_JOBS_PER_CORE = 2


def trusted_sandbox(config: SandboxConfig, version: str) -> Sandbox:
    """For a Ray node, once each guard has been tried there."""
    node = f"The Ray node {ray.util.get_node_ip_address()} is refused"
    if version != __version__:
        raise UserError(f"{node}: it has larm {__version__}, not {version}.")
    try:
        guards = try_guards(config) if config.isolation != "none" else []
    except (UserError, SandboxError) as error:
        raise UserError(f"{node}: {str(error).splitlines()[0]}") from None
    if broken := [guard.name for guard in guards if not guard.holds]:
        raise UserError(
            f"{node}, because these guards do not hold: {', '.join(broken)}. "
            "Run `larm doctor` there."
        )
    return Sandbox(config)


class Grader:
    def __init__(self, config: SandboxConfig, version: str) -> None:
        # Made on first use, because Ray would wrap an error raised here in pages of its own.
        self._make = functools.cache(functools.partial(trusted_sandbox, config, version))
        self._lock = threading.Lock()

    def ready(self) -> str:
        return self._sandbox().check()

    def grade(self, job: Job) -> Verdict:
        return self._sandbox().submit(job).result()

    def _sandbox(self) -> Sandbox:
        with self._lock:
            return self._make()


class RaySandbox(Sandbox):
    """All of a job's ranks and rollout workers share the same graders, by name."""

    def __init__(self, config: Config) -> None:
        settings, slots = config.ray, config.ray.grader_cpus * _JOBS_PER_CORE
        super().__init__(config.sandbox.model_copy(update={"workers": settings.graders * slots}))
        self._patience = settings.patience
        self._graders = [
            connection.spawn(
                Grader,
                config.sandbox.model_copy(update={"workers": settings.grader_cpus}),
                __version__,
                name=f"grader-{number}",
                get_if_exists=True,
                num_cpus=settings.grader_cpus,
                max_concurrency=slots,
            )
            for number in range(settings.graders)
        ]
        self._free: queue.SimpleQueue[Any] = queue.SimpleQueue()
        for grader in self._graders * slots:
            self._free.put(grader)

    def check(self) -> str:
        calls = [connection.when_ready(grader) for grader in self._graders]
        return ", ".join(sorted(set(connection.await_start(calls, "graders", self._patience))))

    def close(self) -> None:
        for _ in range(self.workers):
            self._free.put(None)  # Wakes those that wait for a grader.
        super().close()

    def _grade(self, job: Job) -> Verdict:
        cause = ""
        # A grader's death can fail every one of its slots before that is known.
        for _ in range(connection.ATTEMPTS + self.workers):
            grader = self._free_grader()
            try:
                verdict = connection.result_of(grader.grade.remote(job))
            except connection.WORKER_LOST as error:
                cause = connection.last_line(error)
                logger.warning("A grader was lost, so its job is run again: %s", cause)
                back = connection.when_ready(grader).future()
                back.add_done_callback(lambda _, grader=grader: self._free.put(grader))
            except BaseException:
                self._free.put(grader)
                raise
            else:
                self._free.put(grader)
                return verdict
        return Verdict(Status.SANDBOX_ERROR, detail=cause)

    def _free_grader(self) -> Any:
        try:
            grader = self._free.get(timeout=self._patience)
        except queue.Empty:
            raise SandboxError(
                "Every grader is lost, and none came back in ray.patience."
            ) from None
        if grader is None:
            raise SandboxError("The sandbox has been closed.")
        return grader
