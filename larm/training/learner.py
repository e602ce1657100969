"""The learner updates the policy, and the critic if there is one, from scored groups.

Its life cycle is the same wherever its data comes from:

    resources -> start -> (request -> learn) ... until done -> close
"""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from larm.common.config import RlConfig, SamplingConfig
from larm.common.errors import LarmError
from larm.common.records import Group
from larm.common.seeds import derive_seed
from larm.models import linears
from larm.models.critics import Critic
from larm.models.forward.attention import has_fast_path
from larm.models.forward.packing import Batch
from larm.models.forward.training_pass import Scorer, SharedPrompt, autocast, can_fuse, pack
from larm.models.loading import checkpointing_activations
from larm.runtime.estimates import FEWEST_MICRO_BATCH_TOKENS
from larm.runtime.hardware import Hardware
from larm.sampling.vllm.probe import check_gap
from larm.training import batches, losses, rewards, sharding
from larm.training.algorithms.base import Algorithm, TrainingSample
from larm.training.checkpoints import Checkpoints


class NoDataError(LarmError):
    """`learn` was given no replies."""


class OutOfOrderError(LarmError):
    """A call that the life cycle does not allow at this point."""


class Resources(NamedTuple):
    """What the learner runs on."""

    ranks: int
    device: str


class Models(NamedTuple):
    """What the learner starts from."""

    policy: PreTrainedModel
    critic: Critic | None = None
    reference: PreTrainedModel | None = None
    """The policy that the run began with, for the KL penalty."""


class DataRequest(NamedTuple):
    """The rollouts that the learner wants for its next step."""

    groups: int
    samples_per_group: int
    iteration: int
    """Steps learned so far, which is also the policy's version."""


@dataclass(frozen=True)
class Result:
    """What came of one step of learning."""

    step: int
    priorities: dict[str, float]
    """By task id: 1 where half the replies pass, and 0 where all get the same reward."""
    done: bool
    """If so, the final model has been saved."""
    metrics: dict[str, float | None]


class _Phase(StrEnum):
    NEW = "has not started"
    READY = "has not asked for data"
    WAITING = "waits for data"
    DONE = "is done"
    CLOSED = "is closed"


class Learner:
    """Every rank is given all the groups, runs its share of the replies, and sums gradients.

    Without FSDP, ranks therefore meet once an update, however unequal their shares.
    """

    def __init__(
        self, algorithm: Algorithm, sampling: SamplingConfig, seed: int, hardware: Hardware
    ) -> None:
        self.step = 0
        self.seconds_saving = 0.0
        """All the time that checkpoints and the final model have taken."""
        self._algorithm = algorithm
        self._rl = algorithm.rl
        self._sampling = sampling
        self._seed = seed
        self._hardware = hardware
        self._autocast = functools.partial(autocast, hardware.device, hardware.dtype)
        self._phase = _Phase.NEW

    @property
    def done(self) -> bool:
        return self._phase is _Phase.DONE

    def resources(self) -> Resources:
        """Says which ranks and device the learner has."""
        return Resources(self._hardware.ranks, self._hardware.device.type)

    def start(self, models: Models, checkpoints: Checkpoints | None = None) -> None:
        """Takes the models, and continues the run that `checkpoints` holds, if there is one."""
        self._expect("start", _Phase.NEW)
        rl, (self.policy, self.critic, reference) = self._rl, models
        self._checkpoints = checkpoints
        self._scorer, self._reference = Scorer(self.policy), reference and Scorer(reference)
        trunk = getattr(self.critic, "trunk", None)
        in_trunk = set(_trainable(trunk))
        head = [weight for weight in _trainable(self.critic) if weight not in in_trunk]
        for module, kept_whole in ((self._scorer, []), (self._reference, []), (self.critic, head)):
            if module:
                sharding.place(module, self._hardware, kept_whole)
        self._is_fused = rl.gpu_kernels and can_fuse(self.policy, self._hardware.dtype)
        groups = [
            (_trainable(self.policy), rl.learning_rate),
            (_trainable(trunk), rl.learning_rate),
            (head, rl.critic_learning_rate),
        ]
        self.optimizer = torch.optim.AdamW(
            [{"params": weights, "lr": rate} for weights, rate in groups if weights],
            weight_decay=rl.weight_decay,
            fused=True,
        )
        if checkpoints:
            self.step = checkpoints.restore_optimizer(self.optimizer, self.trained_parameters())
        self._after_step()

    def request(self) -> DataRequest:
        """Says how many groups of how many replies the next step needs."""
        self._expect("request", _Phase.READY, _Phase.WAITING)
        self._phase = _Phase.WAITING
        return DataRequest(self._rl.prompts_per_step, self._rl.samples_per_prompt, self.step)

    def learn(self, groups: Sequence[Group]) -> Result:
        """Learns one step. After the last one, it saves the final model."""
        self._expect("learn", _Phase.WAITING)
        if not any(group.rollouts for group in groups):
            raise NoDataError("The learner was given no replies to learn from.")
        self.step += 1
        rate = learning_rate(self._rl, self.step, has_critic=bool(self.critic))
        self.optimizer.param_groups[0]["lr"] = rate
        samples = self._algorithm.samples(groups, self.values)
        # An older policy's groups have a gap of their own. Its weights were checked by a probe.
        is_on_policy = all(group.policy_version == self.step - 1 for group in groups)
        updates = [
            self._update(batch, not rate, is_on_policy) for batch in self._minibatches(samples)
        ]

        metrics: dict[str, float | None] = {
            "learning_rate": rate,
            "trained_tokens": sum(sample.loss_tokens for sample in samples),
            **self._algorithm.metrics,
        }
        for name in updates[0] if updates else ():
            metrics[name] = float(np.mean([update[name] for update in updates]))
        if self.critic and samples:
            metrics["explained_variance"] = losses.explained_variance(samples)
        self._after_step()
        return Result(self.step, rewards.priorities(groups, self._rl), self.done, metrics)

    def finish(self) -> None:
        """Ends training at the current step, and saves the final model."""
        self._phase = _Phase.DONE
        if self._checkpoints:
            with self._saving() as (policy, _):
                self._checkpoints.save_final(policy, self.step)

    def close(self) -> None:
        """Frees the models."""
        for name in ("policy", "critic", "optimizer", "_scorer", "_reference", "_algorithm"):
            vars(self).pop(name, None)
        self._phase = _Phase.CLOSED

    @contextlib.contextmanager
    def models(self, to_save: bool = False) -> Iterator[tuple[PreTrainedModel, Critic | None]]:
        """Gives the policy and the critic, whole on every rank, to sample from or to save."""
        self._expect("models", _Phase.READY, _Phase.WAITING, _Phase.DONE)
        hardware = self._hardware
        form = (torch.float32, "cpu") if to_save else (hardware.dtype, hardware.device)
        with (
            sharding.gathered(self._scorer, *form) as scorer,
            sharding.gathered(self.critic, *form) as critic,
        ):
            yield scorer.model, critic

    def save_checkpoint(self, **facts: Any) -> None:
        """Stores all that is needed to continue from this step, and these facts with it."""
        assert self._checkpoints
        with self._saving() as models:
            names = [*self.trained_parameters()]
            self._checkpoints.save(self.step, *models, self.optimizer, names, **facts)

    def trained_parameters(self) -> dict[str, nn.Parameter]:
        """Returns them by name, in the optimiser's order."""
        modules = nn.ModuleDict({"policy": self.policy, "critic": self.critic or nn.Module()})
        names = {weight: name for name, weight in modules.named_parameters()}
        return {names[w]: w for group in self.optimizer.param_groups for w in group["params"]}

    def values(self, samples: list[TrainingSample]) -> dict[TrainingSample, np.ndarray]:
        """Returns the critic's estimate before each of these samples' tokens."""
        return self._forward_no_grad(samples, lambda outputs: outputs.values, with_critic=True)

    def accumulate_gradients(
        self, samples: list[TrainingSample], frozen: bool = False
    ) -> dict[str, float]:
        """Computes one minibatch's gradient, the same on every rank however it is divided.

        A `frozen` policy gets none, while the critic warms up.
        """
        rl, hardware = self._rl, self._hardware
        weights = losses.token_weights(samples, rl, self._sampling.token_limit)
        sums = torch.zeros(len(losses.TOKEN_MEANS), device=hardware.device)
        with checkpointing_activations(self.policy), self._fast_layers():
            for run, counts in self._runs(samples):
                prompt = self._shared_prompt(run, frozen)
                for micro_batch in run:
                    targets = losses.Targets.arrays(micro_batch, weights)
                    batch = pack(self.policy, micro_batch, prompt.cache, targets)
                    outputs = self._forward(batch, frozen)
                    loss, observed = losses.total_loss(outputs, losses.Targets(*batch.extras), rl)
                    (loss * counts).backward()
                    sums += observed * counts
                prompt.backward()
        if hardware.ranks > 1:
            trained = _trainable(self.critic) + ([] if frozen else _trainable(self.policy))
            whole = [weight for weight in trained if not sharding.is_sharded(weight)]
            hardware.sum_in_place([sums, *map(_gradient, whole)])
        means = sums / sum(sample.loss_tokens for sample in samples)
        applies = {"value_loss": self.critic, "kl": self._reference}
        metrics = zip(losses.TOKEN_MEANS, means.tolist(), strict=True)
        return {name: value for name, value in metrics if applies.get(name, True)}

    @contextlib.contextmanager
    def _saving(self) -> Iterator[tuple[PreTrainedModel, Critic | None]]:
        started = time.perf_counter()
        with self.models(to_save=True) as models:
            yield models
        self.seconds_saving += time.perf_counter() - started

    def _minibatches(self, samples: list[TrainingSample]) -> list[list[TrainingSample]]:
        """Plans all the step's updates. Later ones carry what the policy said before the first."""
        planned: list[list[TrainingSample]] = []
        for epoch in range(self._rl.epochs):
            seed = derive_seed(self._seed, "minibatches", self.step, epoch)
            planned += batches.minibatches(samples, self._rl.minibatches, seed)
        needed_later = {sample for minibatch in planned[1:] for sample in minibatch}
        recorded = self._forward_no_grad(
            [sample for sample in samples if sample in needed_later], lambda out: out.logprobs
        )
        return planned[:1] + [
            [replace(sample, start_logprobs=recorded[sample]) for sample in minibatch]
            for minibatch in planned[1:]
        ]

    def _update(
        self, samples: list[TrainingSample], frozen: bool, is_on_policy: bool
    ) -> dict[str, float]:
        metrics = self.accumulate_gradients(samples, frozen)
        for name, model in (("grad_norm", self.policy), ("critic_grad_norm", self.critic)):
            if model:
                metrics[name] = sharding.clip_gradients(_trainable(model), self._rl.max_grad_norm)
        if not all(map(math.isfinite, metrics.values())):
            raise LarmError(
                f"The loss or its gradient is not finite at step {self.step}. The checkpoints are "
                "intact. Try a lower rl.learning_rate."
            )
        if self._sampling.uses_server and is_on_policy:
            check_gap(
                metrics["sampler_gap"], self._sampling, self._hardware, f"at step {self.step}"
            )
        self.optimizer.step()
        self.optimizer.zero_grad()
        return metrics

    def _forward(
        self, batch: Batch, frozen: bool, with_reference: bool = True, with_critic: bool = True
    ) -> losses.Outputs:
        temperature, whole = self._sampling.temperature, batch
        if batch.cache and (self._reference or hasattr(self.critic, "trunk")):
            whole = pack(self.policy, batch.sequences)  # The cache is of no use to another model.
        reference = values = None
        with self._autocast():
            with torch.set_grad_enabled(not frozen):
                scores = self._scorer(batch, temperature, self._is_fused)
            if self._reference and with_reference:
                with torch.no_grad():
                    reference = self._reference(whole, temperature, self._is_fused).logprobs
            if self.critic and with_critic:
                values = self.critic(whole, scores.hidden)
        return losses.Outputs(scores.logprobs, scores.entropy, reference, values)

    @torch.no_grad()
    def _forward_no_grad(
        self,
        samples: list[TrainingSample],
        pick: Callable[[losses.Outputs], Any],
        with_critic: bool = False,
    ) -> dict[TrainingSample, np.ndarray]:
        """Returns what the models say now. Each rank computes its share, and all get all."""
        if not samples:
            return {}
        computed = []
        with self._fast_layers():
            for run, counts in self._runs(samples):
                cache = self._shared_prompt(run, frozen=True).cache
                for micro_batch in run:
                    batch = pack(self.policy, micro_batch, cache)
                    outputs = self._forward(batch, True, False, with_critic)
                    computed.append((micro_batch, pick(outputs) * counts))
        return batches.from_all_ranks(samples, computed, self._hardware)

    @contextlib.contextmanager
    def _fast_layers(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(linears.for_training(self.policy))
            if self._is_fused:
                from larm.models.forward import fused

                others = (
                    getattr(self._reference, "model", None),
                    getattr(self.critic, "trunk", None),
                )
                for model in filter(None, (self.policy, *others)):
                    stack.enter_context(fused.layers(model, self._hardware.dtype))
            yield

    def _runs(self, samples: list[TrainingSample]) -> list[tuple[batches.Run, bool]]:
        hardware, budget = self._hardware, self._rl.micro_batch_tokens or FEWEST_MICRO_BATCH_TOKENS
        is_padded = not has_fast_path(self.policy)
        return batches.runs_of_rank(
            samples, budget, hardware.rank, hardware.ranks, hardware.shards, is_padded
        )

    def _shared_prompt(self, run: batches.Run, frozen: bool) -> SharedPrompt:
        """It is empty for a run of one micro-batch, which computes its own prompts."""
        with self._autocast(), torch.set_grad_enabled(not frozen):
            return SharedPrompt(self.policy, run[0][0].prompt_ids if len(run) > 1 else ())

    def _after_step(self) -> None:
        self._phase = _Phase.READY
        if self.step >= self._rl.steps:
            self.finish()

    def _expect(self, call: str, *phases: _Phase) -> None:
        if self._phase not in phases:
            raise OutOfOrderError(f"`{call}` is out of order: the learner {self._phase}.")


def learning_rate(rl: RlConfig, step: int, has_critic: bool) -> float:
    """Returns the policy's rate at a step, counted from 1. It is 0 while the critic warms up.

    It depends on nothing but the settings, so a run that is extended joins the longer run's curve.
    """
    waited = rl.critic_warmup_steps if has_critic else 0
    step, steps = step - waited, rl.steps - waited
    if step <= rl.warmup_steps:
        return rl.learning_rate * (max(0, step) / max(1, rl.warmup_steps))
    # The rate would reach 0 one step after the last, so that no step is wasted.
    progress = (step - 1 - rl.warmup_steps) / (steps - rl.warmup_steps)
    shares = {
        "constant": 1,
        "linear": 1 - progress,
        "cosine": math.cos(math.pi * progress / 2) ** 2,
    }
    return rl.learning_rate * shares[rl.lr_schedule]


def _trainable(module: nn.Module | None) -> list[nn.Parameter]:
    return [weight for weight in module.parameters() if weight.requires_grad] if module else []


def _gradient(weight: nn.Parameter) -> Tensor:
    """It is zero on a rank that had no reply to learn from."""
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    return weight.grad
