"""The settings of SFT and RL."""

import re
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BeforeValidator, ConfigDict, Field

from larm.common.config.section import (
    SERVER_URL,
    Count,
    CountOrZero,
    MayChange,
    Names,
    NonNegative,
    Positive,
    Section,
    Share,
    as_list,
)
from larm.common.redaction import without_secret_fields

ALGORITHMS = ("ppo", "grpo", "rloo", "distill")
TestReward = Literal["all", "fraction"]

_FUNCTION = re.compile(r".+:([^\W\d][\w.]*)")


class LoraConfig(Section):
    """Training an adapter in place of the model's own weights."""

    rank: CountOrZero = 0
    """0 trains all the weights, unless `model` is an adapter, which is then trained further."""
    alpha: Positive | None = None
    """Twice the rank by default."""
    dropout: Share = 0.0
    """Used in SFT. RL always runs without dropout."""
    target_modules: Names = []
    """By default all linear layers of the language model, which leaves out a mixture's experts."""


class SftConfig(Section):
    """Any other key goes to TRL's `SFTConfig`."""

    model_config = ConfigDict(extra="allow")

    max_steps: Annotated[Count | None, MayChange("sft")] = None
    """By default `sft.num_train_epochs` decides, which is 1."""
    replies: Names = []
    """Teach the passing replies of these RL runs or evaluations, in place of the references."""
    sampled_tasks: CountOrZero = 0
    """Without `sft.replies`: sample the model on this many tasks first, and teach what passes."""
    samples_per_task: Count = 4
    """How many replies it draws to each of those tasks."""
    replies_per_task: Count = 2
    """Of the passing replies, the most that one task contributes."""
    episodes: Names = []
    """Teach the episodes in these files or folders of mini-swe-agent's, in place of any task."""

    @pydantic.model_validator(mode="after")
    def _one_kind_of_target(self) -> Self:
        if self.replies and self.episodes:
            raise ValueError("sft.replies and sft.episodes each say what to teach. Set only one")
        return self

    @pydantic.model_serializer(mode="wrap")
    def _without_secrets(self, dump: pydantic.SerializerFunctionWrapHandler) -> Any:
        return without_secret_fields(dump(self))

    @property
    def samples_first(self) -> bool:
        """Whether SFT begins with an evaluation, whose passing replies it then teaches."""
        return bool(self.sampled_tasks) and not (self.replies or self.episodes)

    @classmethod
    def marked(cls, kind: type[MayChange], command: str) -> set[str]:
        """Two of TRL's settings may change too. They have no field here to be marked on."""
        of_trl = {"save_steps", "save_total_limit"} if (kind, command) == (MayChange, "sft") else ()
        return super().marked(kind, command).union(of_trl)


class TeacherConfig(Section):
    """A larger model that says, in RL, how likely it finds each of the student's tokens."""

    model: str | None = None
    """A hub id or a folder. It must have the student's tokenizer."""
    weight: Positive = 1.0
    """Of its part in a token's advantage, beside the rewards' part."""
    url: Annotated[str | None, MayChange()] = None
    """Of a vLLM server with that model, as `http://host:port/v1`. Otherwise each rank loads it."""

    @pydantic.model_validator(mode="after")
    def _is_named(self) -> Self:
        if not self.model and (self.url or self.weight != 1):
            raise ValueError("teacher.url and teacher.weight need teacher.model")
        if self.url and not SERVER_URL.fullmatch(self.url):
            raise ValueError("write teacher.url as http://host:port/v1. VLLM_API_KEY holds any key")
        return self


class RlConfig(Section):
    """What an RL step samples, how it is rewarded, and how the learner uses it."""

    algorithm: str = "ppo"
    """`ppo`, `grpo`, `rloo`, `distill` for a teacher alone, or your own as `FILE.py:NAME`."""
    steps: Annotated[Count, MayChange("rl")] = 100
    """Each samples, grades and learns once. Raise it to continue a finished run."""
    prompts_per_step: Count = 4
    """Over all ranks together."""
    samples_per_prompt: Count = 8
    """The size of a group."""
    probe_samples: Annotated[int, Field(ge=2)] | None = None
    """Sample this many first, and the rest of a group only if their tests' rewards differ."""
    reward: TestReward = "all"
    """1 if every test passes and otherwise 0, or the share passed of those that take work."""
    reward_funcs: Names = []
    """Your own, each as `FILE.py:NAME` or `module:NAME`. They add to the tests' reward."""
    reward_weights: Annotated[list[float], BeforeValidator(as_list)] = []
    """What each of `rl.reward_funcs` is multiplied by. By default 1."""
    reward_messages: bool = False
    """Give those functions real lists of chat messages, for one that loops over them."""
    cut_off: Literal["grade", "zero", "skip"] = "grade"
    """A reply that hit `sampling.max_new_tokens` is graded, gets 0 for tests, or is left out."""
    skip_flat_groups: bool = True
    """Do not learn from a group whose rewards are all equal, unless there is a teacher."""
    curriculum: Literal["prioritised", "uniform"] = "prioritised"
    """`prioritised` favours tasks that the model sometimes solves."""
    single_process_tasks: bool = False
    """Also train on tasks that need one process, where a solution can tamper with its verdict."""
    rollouts: Literal["local", "async", "ray"] = "local"
    """Each rank samples for itself. Or vLLM, or workers on Ray, do while the learner trains."""
    max_staleness: CountOrZero = 1
    """With `async` or `ray`, a group sampled more steps ago is dropped. With 0, workers wait."""
    learning_rate: Positive = 5e-6
    """Of the policy, with AdamW."""
    warmup_steps: CountOrZero = 0
    """The policy's rate rises linearly over these steps."""
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    """After that, the policy's rate stays, or falls towards 0 at the end of `rl.steps`."""
    weight_decay: NonNegative = 0.0
    """AdamW's."""
    max_grad_norm: Positive = 1.0
    """The policy's and the critic's gradients are each clipped to this norm."""
    epochs: Count = 1
    """Passes over each step's rollouts."""
    minibatches: Count = 1
    """Optimiser updates in each pass."""
    micro_batch_tokens: Annotated[Count | None, MayChange()] = None
    """Tokens a pass: 1024 on a CPU, and on a GPU what fits, up to 16384. It bounds memory."""
    gpu_kernels: Annotated[bool, MayChange()] = True
    """On a GPU, train with larm's fused kernels, if they pass a check at the start."""
    activation_checkpointing: Annotated[bool, MayChange()] = False
    """Recompute activations in the backward pass, to save memory."""
    clip_low: Share = 0.2
    """The probability ratio is clipped at 1 minus this."""
    clip_high: NonNegative = 0.28
    """The probability ratio is clipped at 1 plus this."""
    max_importance_weight: Annotated[float, Field(ge=1)] = 2.0
    """Caps the correction for the gap between the sampler's and the learner's probabilities."""
    loss_average: Literal["token", "sequence", "constant"] = "token"
    """Over all tokens (DAPO), within each reply first (GRPO), or by a fixed length (Dr. GRPO)."""
    scale_advantages: bool = True
    """Divide by the standard deviation: the group's in GRPO, the batch's in PPO. Not in RLOO."""
    kl_coef: NonNegative = 0.0
    """Weight of the KL divergence from the starting policy."""
    entropy_coef: NonNegative = 0.0
    """Weight of the entropy bonus."""
    critic: Literal["head", "lstm", "separate"] = "head"
    """PPO: a head or an LSTM on the policy's hidden states, or a model of its own."""
    critic_learning_rate: Positive = 3e-3
    """PPO: of the value head or LSTM. A separate trunk uses `rl.learning_rate`."""
    critic_warmup_steps: CountOrZero = 0
    """PPO: the first steps train only the critic."""
    group_baseline: bool = True
    """PPO: subtract the other replies' mean advantage, and so the critic's error about the task."""
    value_clip: Positive = 0.2
    """PPO: how far one step may move a value estimate."""
    gamma: Share = 1.0
    """PPO: the discount per token."""
    lambda_policy: Share = 1.0
    """PPO: GAE's lambda for advantages."""
    lambda_critic: Share = 1.0
    """PPO: GAE's lambda for the critic's targets."""
    save_every: Annotated[Count, MayChange("rl")] = 20
    """Steps between checkpoints. The last step is always saved."""
    keep_checkpoints: Annotated[Count, MayChange("rl")] = 2
    """The newest this many are kept, and the best on the valid split."""
    validate_every: Annotated[CountOrZero, MayChange("rl")] = 20
    """Steps between greedy passes over the valid split, from step 0. 0 turns them off."""
    valid_limit: Count | None = 128
    """At most this many tasks in each pass."""
    watched_tasks: Annotated[CountOrZero, MayChange("rl")] = 4
    """Each pass also samples a group for this many tasks, and records them token by token."""

    @property
    def reward_names(self) -> list[str]:
        return [reference.rpartition(":")[2] for reference in self.reward_funcs]

    @pydantic.model_validator(mode="after")
    def _groups_can_be_compared(self) -> Self:
        if self.samples_per_prompt == 1 and self.algorithm in ("grpo", "rloo"):
            raise ValueError(f"{self.algorithm} needs rl.samples_per_prompt of 2 or more")
        if self.minibatches > self.prompts_per_step * self.samples_per_prompt:
            raise ValueError("rl.minibatches is more than the replies in a step. Lower it")
        return self

    @pydantic.model_validator(mode="after")
    def _functions_are_named(self) -> Self:
        if self.algorithm not in ALGORITHMS and not _FUNCTION.fullmatch(self.algorithm):
            raise ValueError(
                f"rl.algorithm={self.algorithm} is unknown. "
                f"Choose from {', '.join(ALGORITHMS)}, or name a function as FILE.py:NAME"
            )
        taken = {"tests"}
        for reference in self.reward_funcs:
            if not (match := _FUNCTION.fullmatch(reference)):
                raise ValueError(f"rl.reward_funcs: write {reference} as FILE.py:NAME")
            if match[1] in taken:
                raise ValueError(f"rl.reward_funcs: two rewards are named {match[1]}. Rename one")
            taken.add(match[1])
        return self
