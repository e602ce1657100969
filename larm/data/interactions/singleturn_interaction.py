"""One prompt, one reply, one verdict."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Protocol

from larm.common.records import Completion, Group, Rollout, Task, Verdict
from larm.data.envs.base_env import BaseEnv


class Sampler(Protocol):
    def encode(self, prompt: str) -> tuple[int, ...]: ...

    def sample(
        self, prompts: Sequence[tuple[int, ...]], seeds: Sequence[int], samples: int
    ) -> Iterator[tuple[int, int, Completion]]:
        """Each reply as it finishes, with the index of its prompt and its place in the group."""


class SingleTurnInteractionManager:
    def __init__(self, sampler: Sampler, env: BaseEnv) -> None:
        self.sampler = sampler
        self.env = env
        self.seconds = {"sample": 0.0, "grade": 0.0}
        """Of the last run. Grading overlaps sampling, so only the wait at the end is counted."""

    def run(
        self,
        tasks: Sequence[Task],
        samples: int,
        seeds: Sequence[int] | None = None,
        policy_version: int = 0,
        on_group: Callable[[Group], None] = lambda group: None,
    ) -> list[Group]:
        """A group of `samples` scored replies for each task. A task's seed decides its replies."""
        started = time.perf_counter()
        prompts = [self.sampler.encode(task.prompt) for task in tasks]
        replies: list[dict[int, tuple[Completion, Future[Verdict]]]] = [{} for _ in tasks]
        being_graded: deque[int] = deque()
        groups: dict[int, Group] = {}

        def finish(index: int) -> None:
            rollouts = tuple(self._rollout(*replies[index][place]) for place in range(samples))
            groups[index] = Group(tasks[index], prompts[index], rollouts, policy_version)
            on_group(groups[index])

        for index, place, completion in self.sampler.sample(
            prompts, seeds or range(len(tasks)), samples
        ):
            replies[index][place] = completion, self.env.submit(tasks[index], completion.text)
            if len(replies[index]) == samples:
                being_graded.append(index)
            while being_graded and all(v.done() for _, v in replies[being_graded[0]].values()):
                finish(being_graded.popleft())
        sampled = time.perf_counter()
        for index in being_graded:
            finish(index)
        self.seconds = {"sample": sampled - started, "grade": time.perf_counter() - sampled}
        return [groups[index] for index in range(len(tasks))]

    def _rollout(self, completion: Completion, verdict: Future[Verdict]) -> Rollout:
        return Rollout(completion, verdict.result(), self.env.reward(verdict.result()))
