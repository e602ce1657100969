"""Keeps the rollout workers busy, and their groups in a bounded buffer. First rank only."""

import os
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import ray

from larm import __version__
from larm.cluster import connection
from larm.common.config import Config
from larm.common.errors import LarmError
from larm.common.logging import logger
from larm.common.records import Group, Task
from larm.training.curriculum import Curriculum
from larm.training.learner import DataRequest
from larm.training.rollouts.source import seed_of
from larm.training.rollouts.weights import Weights
from larm.training.rollouts.worker import Order, RolloutWorker


@dataclass(frozen=True)
class _Assignment:
    order: Order
    place: int
    """Of its first task, among those ordered at its version."""
    worker: Any = None
    attempts: int = 0


class Dispatcher:
    """Orders are queued on the workers ahead of need, so they work on while the learner trains.

    A group is in exactly one place: waiting for a worker, under way, or in the buffer.
    """

    def __init__(self, config: Config, curriculum: Curriculum, gpus: float) -> None:
        self._config = config
        self._curriculum = curriculum
        arguments = (RolloutWorker, config, os.getcwd(), __version__)
        self._workers = [
            connection.spawn(*arguments, num_cpus=config.ray.worker_cpus, num_gpus=gpus)
            for _ in range(config.ray.rollout_workers)
        ]
        calls = [connection.when_ready(worker) for worker in self._workers]
        connection.await_start(calls, "rollout workers", config.ray.patience)
        self._restarting: dict[Any, Any] = {}
        self._waiting: list[_Assignment] = []
        self._under_way: dict[Any, _Assignment] = {}
        self._buffer: dict[tuple[int, int], Group] = {}

    def collect(self, request: DataRequest, weights: Weights) -> tuple[list[Group], dict[str, int]]:
        """The oldest groups that are ready, and counts of what went wrong meanwhile."""
        counts = {"stale_groups": self._drop_stale(request.iteration), "lost_workers": 0}
        self._order_ahead(request, ray.put(weights))
        while True:
            self._assign()
            has_enough = len(self._buffer) >= request.groups
            calls = [*self._under_way, *self._restarting]
            is_stuck = not self._under_way
            timeout = 0 if has_enough else self._config.ray.patience if is_stuck else None
            done, _ = ray.wait(calls, timeout=timeout) if calls else ([], [])
            if done:
                counts["lost_workers"] += self._receive(done[0])
            elif has_enough:
                return [
                    self._buffer.pop(key) for key in sorted(self._buffer)[: request.groups]
                ], counts
            else:
                raise LarmError(
                    "Every rollout worker is lost, and none came back in ray.patience. "
                    "Run the same command again to continue from the last checkpoint."
                )

    def undelivered(self) -> list[Task]:
        ordered = [*self._under_way.values(), *self._waiting]
        tasks = [task for each in ordered for task in each.order.tasks]
        return [group.task for group in self._buffer.values()] + tasks

    def _drop_stale(self, version: int) -> int:
        before, oldest = len(self.undelivered()), version - self._config.rl.max_staleness
        self._buffer = {key: group for key, group in self._buffer.items() if key[0] >= oldest}
        self._waiting = [each for each in self._waiting if each.order.version >= oldest]
        for call, each in [*self._under_way.items()]:
            if each.order.version < oldest:
                ray.cancel(call)
                del self._under_way[call]
        return before - len(self.undelivered())

    def _order_ahead(self, request: DataRequest, weights: Any) -> None:
        rl, version = self._config.rl, request.iteration
        steps = min(rl.max_staleness + 1, rl.steps - version)
        missing = steps * request.groups - len(self.undelivered())
        size = -(-request.groups // len(self._workers))
        for start in range(0, missing, request.groups):
            tasks = self._curriculum.draw(min(request.groups, missing - start))
            seeds = [seed_of(self._config.seed, version, start + n) for n in range(len(tasks))]
            for first in range(0, len(tasks), size):
                part = slice(first, first + size)
                order = Order(tasks[part], seeds[part], request.samples_per_group, version, weights)
                self._waiting.append(_Assignment(order, start + first))

    def _assign(self) -> None:
        living = [each for each in self._workers if each not in self._restarting.values()]
        while living and self._waiting:
            load = Counter(each.worker for each in self._under_way.values())
            assignment, worker = self._waiting.pop(0), min(living, key=load.__getitem__)
            call = worker.roll_out.remote(assignment.order)
            self._under_way[call] = replace(assignment, worker=worker)

    def _receive(self, call: Any) -> bool:
        """Returns whether a worker has been found dead."""
        if call in self._restarting:
            del self._restarting[call]
            connection.await_start([call], "rollout workers", self._config.ray.patience)
            return False
        assignment = self._under_way.pop(call)
        try:
            groups = connection.result_of(call)
        except connection.WORKER_LOST as error:
            return self._do_again(assignment, connection.last_line(error))
        for place, group in enumerate(groups, assignment.place):
            self._buffer[group.policy_version, place] = group
        return False

    def _do_again(self, assignment: _Assignment, cause: str) -> bool:
        if assignment.attempts + 1 >= connection.ATTEMPTS:
            raise LarmError(f"Rollout workers keep dying: {cause}")
        self._waiting.append(replace(assignment, attempts=assignment.attempts + 1))
        if assignment.worker in self._restarting.values():
            return False
        logger.warning(
            "A rollout worker was lost. It is replaced, and its work done again: %s", cause
        )
        self._restarting[connection.when_ready(assignment.worker)] = assignment.worker
        return True
