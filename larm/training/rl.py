"""`larm rl`: sample, grade, learn; with validation, checkpoints and every rollout on record."""

import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from larm.common.config import Config
from larm.common.errors import UserError
from larm.common.logging import Progress, format_metrics, logger
from larm.common.records import Group, Status, Task
from larm.common.seeds import derive_seed
from larm.data.preparation import fixed_sample
from larm.data.task_rows import content_id
from larm.evaluation.scores import Line, required_score, rollout_lines
from larm.models import provenance
from larm.models.critics import Critic, HeadCritic, LstmCritic, SeparateCritic
from larm.models.loading import find_model, load_model
from larm.models.stage import Stage, open_stage
from larm.training import advantages, checkpoints
from larm.training.curriculum import Curriculum
from larm.training.interruption import Interrupted, StopRequest
from larm.training.learner import Learner
from larm.training.trackers import Trackers, check_trackers, open_trackers
from larm.training.validation import validate

_LOGGED = (
    "reward",
    "reply_tokens",
    "flat_groups",
    "entropy",
    "kl",
    "explained_variance",
    "valid_pass@1",
    "seconds",
)


# From a validation's lines and gamma to matplotlib figures by name.
Draw = Callable[[Sequence[Line], float], dict[str, Any]]


def train_rl(config: Config, draw: Draw | None = None) -> None:
    check_trackers(config)
    if not config.sampling.temperature:
        raise UserError("RL needs replies that differ. Set sampling.temperature above 0.")
    with open_stage(config, "rl") as stage:
        if (stage.run.finished_steps or 0) >= config.rl.steps:
            logger.info("This run has finished. To train further, raise rl.steps.")
            return
        RlRun(stage).train(draw)


class RlRun:
    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._rl = rl = stage.config.rl
        hardware = stage.hardware
        stage.sandbox.check()
        tasks, self._valid = _tasks(stage)
        self._fingerprint = content_id(*(task.prompt + task.test for task in tasks))
        checkpoint = hardware.from_main(
            lambda: checkpoints.checkpoint_to_resume(stage.run, self._fingerprint)
        )
        self._sketches = hardware.from_main(lambda: provenance.trained_on(stage.source.name, tasks))

        self.learner = _new_learner(stage, checkpoint)
        self.curriculum = Curriculum(tasks, stage.config.seed, rl.curriculum == "prioritised")
        self._best: dict[str, float] = {"step": 0, "valid_pass@1": -1}
        if checkpoint:
            record = provenance.read_record(checkpoint)
            self.curriculum.restore(record["curriculum"])
            self._best = record["best"]
            logger.info("Continuing from %s", checkpoint)

    def train(self, draw: Draw | None = None) -> None:
        stage, rl, learner = self._stage, self._rl, self.learner
        is_main = stage.hardware.is_main
        if is_main:
            stage.run.start()
            stage.run.rewind(learner.step)
        with open_trackers(stage, learner.step + bool(learner.step)) as trackers:
            if self._valid and not learner.step:
                trackers.log({"step": 0, **self._validate(trackers, draw)})
            with StopRequest() as stop, Progress("Step", rl.steps, learner.step) as progress:
                while learner.step < rl.steps:
                    groups, metrics = self.step()
                    step, is_last = learner.step, learner.step == rl.steps
                    if self._valid and (is_last or step % rl.validate_every == 0):
                        metrics |= self._validate(trackers, draw)
                    if is_main:
                        stage.run.record_replies("rollouts", step, rollout_lines(step, groups))
                        stage.run.record(metrics)
                    trackers.log(metrics)
                    progress.advance(note=format_metrics(metrics, *_LOGGED))
                    must_stop, is_best = stage.hardware.any(stop.made), self._best["step"] == step
                    if is_last or is_best or must_stop or step % rl.save_every == 0:
                        self._save()
                    if must_stop and not is_last:
                        raise Interrupted(step)
                with learner.models(to_save=True) as (policy, _):
                    final = (stage, policy, self._sketches, learner.step)
                    stage.hardware.from_main(lambda: checkpoints.save_final(*final))

    def step(self) -> tuple[list[Group], dict[str, Any]]:
        started, version = time.perf_counter(), self.learner.step
        tasks = self.curriculum.draw(self._rl.prompts_per_step)
        seeds = [derive_seed(self._stage.config.seed, "rl", version, n) for n in range(len(tasks))]
        with self.learner.models() as (policy, critic):
            interaction = self._stage.interaction(policy, critic=critic, reward=self._rl.reward)
            groups = self._stage.roll_out(
                interaction, tasks, seeds, self._rl.samples_per_prompt, policy_version=version
            )
        graded = time.perf_counter()
        result = self.learner.learn(groups)
        self.curriculum.update(result.priorities)

        ended = time.perf_counter()
        phases = {**interaction.seconds, "learn": ended - graded}
        by_rank = self._stage.hardware.gather_shares([phases])
        return groups, {
            "step": self.learner.step,
            "seconds": ended - started,
            **_rollout_metrics(groups),
            **result.metrics,
            **{f"seconds_{name}": seconds for name, seconds in phases.items()},
            "seconds_by_rank": {str(rank): each for rank, each in enumerate(by_rank)},
        }

    def _validate(self, trackers: Trackers, draw: Draw | None) -> dict[str, float]:
        stage, step = self._stage, self.learner.step
        lines = validate(stage, self.learner, self._valid)
        if stage.hardware.is_main:
            stage.run.record_replies("validation", step, lines)
        if draw and trackers.started:
            trackers.log_figures(draw(lines, self._rl.gamma), step)
        score, _ = required_score([line for line in lines if line["decoding"] == "greedy"])
        if step and score > self._best["valid_pass@1"]:
            self._best = {"step": step, "valid_pass@1": score}
        return {"valid_pass@1": score}

    def _save(self) -> None:
        stage, best = self._stage, self._best
        facts = {"tasks": self._fingerprint, "curriculum": self.curriculum.state(), "best": best}
        checkpoints.save_checkpoint(stage, self.learner, self._sketches, **facts)
        stage.hardware.from_main(
            lambda: checkpoints.prune(stage.run, self._rl.keep_checkpoints, int(best["step"]))
        )


def _tasks(stage: Stage) -> tuple[list[Task], list[Task]]:
    rl = stage.config.rl
    prepared = stage.tasks("rl", ["train", "valid"] if rl.validate_every else ["train"])
    prepared.drop_if(
        "train", [bool(task.defect) for task in prepared.splits["train"]], "fails verification"
    )
    if not rl.single_process_tasks:
        flags = [task.single_process for task in prepared.splits["train"]]
        prepared.drop_if("train", flags, "needs one process, and rl.single_process_tasks is off")
    return prepared.require("train"), fixed_sample(prepared.splits.get("valid", []), rl.valid_limit)


def _new_learner(stage: Stage, checkpoint: Path | None) -> Learner:
    config = stage.config
    torch.manual_seed(config.seed)  # Every rank starts from the same new weights.
    source = find_model(str(checkpoint)) if checkpoint else stage.source
    policy = load_model(source, lora=config.lora)
    if config.rl.activation_checkpointing:
        policy.activation_checkpointing_enable({"use_reentrant": False})
    critic: Critic | None = None
    if config.rl.algorithm == "ppo":
        width = policy.get_output_embeddings().weight.shape[1]
        if config.rl.critic == "separate":
            critic = SeparateCritic(width, load_model(stage.source, lora=config.lora))
        else:
            critic = HeadCritic(width) if config.rl.critic == "head" else LstmCritic(width)
        if checkpoint:
            checkpoints.restore_critic(critic, checkpoint)
    # The policy that the run began with, its adapter included.
    reference = load_model(stage.source) if config.rl.kl_coef else None
    learner = Learner(policy, critic, reference, config, stage.hardware)
    if checkpoint:
        checkpoints.restore_optimizer(learner, checkpoint)
    return learner


def _rollout_metrics(groups: Sequence[Group]) -> dict[str, float | None]:
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    by_group = [[each.reward for each in g.rollouts if each.reward is not None] for g in groups]
    rewards = [reward for group in by_group for reward in group]
    tokens = sum(len(rollout.completion.token_ids) for rollout in rollouts)
    statuses = [rollout.verdict.status for rollout in rollouts]
    return {
        "reward": statistics.fmean(rewards) if rewards else None,
        "completion_tokens": tokens,
        "reply_tokens": tokens / len(rollouts),
        "cut_off": statistics.fmean(each.completion.stop_reason == "length" for each in rollouts),
        "flat_groups": statistics.fmean(map(advantages.is_flat, by_group)),
        **{f"status_{status}": statuses.count(status) / len(statuses) for status in Status},
    }
