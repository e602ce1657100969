"""A look at the policy on the valid split: its greedy score, and a few tasks token by token."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from larm.common.records import Group, Task
from larm.evaluation.runner import greedily, sample_and_grade
from larm.evaluation.scores import Line, rollout_lines
from larm.models.hardware import autocast
from larm.models.packing import Tree
from larm.models.scoring import score
from larm.models.stage import Stage
from larm.training.learner import Learner


def validate(stage: Stage, learner: Learner, tasks: Sequence[Task]) -> list[Line]:
    """A greedy line for each task, then a sampled group's lines for each watched task."""
    rl, hardware = stage.config.rl, stage.hardware
    with learner.models() as (policy, critic):
        interaction = stage.interaction(policy, greedily(stage.config.sampling))
        greedy = sample_and_grade(stage, interaction, tasks, 1, "Validating")
        interaction = stage.interaction(policy, critic=critic, reward=rl.reward)
        watched = sample_and_grade(
            stage, interaction, tasks[: rl.watched_tasks], rl.samples_per_prompt, "Watching"
        )
        traces = hardware.gather_shares(
            [_traces(stage, policy, group) for group in hardware.my_share(watched)]
        )
    step = learner.step
    greedy, watched = (
        [replace(group, policy_version=step) for group in groups] for groups in (greedy, watched)
    )
    sampled = zip(
        rollout_lines(step, watched),
        (trace for group in traces for trace in group),
        strict=True,
    )
    return [line | {"decoding": "greedy"} for line in rollout_lines(step, greedy)] + [
        line | {"decoding": "sampled"} | trace for line, trace in sampled
    ]


@torch.no_grad()
def _traces(stage: Stage, policy: Any, group: Group) -> list[Line]:
    hardware, tokenizer = stage.hardware, stage.source.chat.tokenizer
    completions = [rollout.completion for rollout in group.rollouts]
    tree = Tree(group.prompt_ids, [each.token_ids for each in completions])
    with autocast(hardware.device, hardware.dtype):
        entropy = score(policy, [tree], stage.config.sampling.temperature).entropy
    entropies = entropy.split([len(each.token_ids) for each in completions])
    return [
        {
            "tokens": [tokenizer.decode([token]) for token in completion.token_ids],
            "values": [round(each, 4) for each in completion.values],
            "entropy": [round(each, 4) for each in row.tolist()],
        }
        for completion, row in zip(completions, entropies, strict=True)
    ]
