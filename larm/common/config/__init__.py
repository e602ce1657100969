"""Every setting, with its default. docs/config.md is generated from this package's docstrings."""

import re
import shlex
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BeforeValidator, Field, JsonValue

from larm.common.config.data import RATIO_KEYS, SPLITS, ChatConfig, DataConfig
from larm.common.config.section import (
    SERVER_URL,
    Count,
    CountOrZero,
    MayChange,
    Names,
    NonNegative,
    Positive,
    Section,
    Seed,
    Share,
    UnusedBy,
    as_list,
)
from larm.common.config.training import (
    ALGORITHMS,
    LoraConfig,
    RlConfig,
    SftConfig,
    TeacherConfig,
    TestReward,
)
from larm.common.redaction import without_secret_fields, without_secret_words

__all__ = [
    "ALGORITHMS",
    "EVAL_MAX_NEW_TOKENS",
    "RATIO_KEYS",
    "SPLITS",
    "Config",
    "Section",
    "TestReward",
]

LEAST_MEMORY_MB = 128
"""A job's processes start with some tens of MB that they inherit."""

_RL_MAX_NEW_TOKENS = 256
EVAL_MAX_NEW_TOKENS = 32_768
_FEEDBACK_TOKENS = 512  # What an episode's length allows for each piece of repair's feedback.
_FIELDS_OF_LARMS_OWN = {"model": (), "messages": (), "n": (None, 1), "stream": (None, False)}


class SamplingConfig(Section):
    """How replies are drawn, and by what."""

    engine: Annotated[Literal["builtin", "vllm", "openai"], MayChange("rl")] = "builtin"
    """larm's own sampler, vLLM, or for evaluation any chat-completions server."""
    max_new_tokens: Count | None = None
    """A reply is cut off at this length: by default 256 in RL, and 32768 in an evaluation."""
    temperature: NonNegative = 0.8
    """0 is greedy. A model's own generation settings are never used."""
    top_k: CountOrZero = 0
    """Evaluation only: draw from this many likeliest tokens. 0 is off."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Evaluation only: then draw from the likeliest tokens that make up this probability."""
    stop_at_code_end: bool = True
    """RL only: end a reply at a closing fence, once it defines what the task asks for."""
    batch_size: Annotated[Count, MayChange()] = 64
    """Replies under way at once for each rank or worker. Lower it if memory runs out."""
    gpu_kernels: Annotated[bool, MayChange()] = True
    """On a GPU, sample with larm's kernels and CUDA graphs, if they pass a check at the start."""
    url: Annotated[Names, BeforeValidator(lambda urls: urls or []), MayChange()] = []
    """Of running servers, each as `http://host:port/v1`. Without any, larm starts vLLM itself."""
    extra_body: dict[str, JsonValue] = {}
    """With `openai`, fields that are merged into each request. Null removes a field."""
    command: Annotated[str, MayChange()] = "vllm"
    """The `vllm` program that larm starts."""
    server_args: Annotated[str, MayChange()] = ""
    """More arguments for its `vllm serve`, as they would be typed in a shell."""
    gpus: Annotated[Names, MayChange()] = []
    """GPUs of vLLM's own on each node, by their ids there. By default it shares the trainer's."""
    gpu_share: Annotated[float, Field(gt=0, lt=1), MayChange()] = 0.4
    """vLLM's share of a GPU's memory where RL uses that GPU too, or of a CPU's memory."""
    patience: Annotated[Positive, MayChange()] = 600.0
    """Seconds to wait for a server to start, or to answer. A long `openai` reply gets more."""
    max_gap: Annotated[Positive | None, MayChange()] = None
    """With vLLM, a larger `sampler_gap` is an error: 0.1 in bf16; in fp32 0.001, 0.01 on a GPU."""

    @pydantic.field_serializer("command", "server_args")
    def _without_secret_words(self, words: str) -> str:
        """Whatever stores or sends the settings dumps them, so no secret gets past this."""
        return without_secret_words(words)

    @pydantic.field_serializer("extra_body")
    def _without_secret_fields(self, fields: dict[str, JsonValue]) -> dict[str, JsonValue]:
        return dict(without_secret_fields(fields))

    @property
    def uses_server(self) -> bool:
        """Whether another process draws the replies, from its own copy of the weights."""
        return self.engine != "builtin"

    @property
    def is_text_only(self) -> bool:
        """Whether that server gives no token ids, and takes no weights."""
        return self.engine == "openai"

    @property
    def token_limit(self) -> int:
        """The most tokens that a sampler with these settings writes in one reply."""
        return self.max_new_tokens or _RL_MAX_NEW_TOKENS

    def for_evaluation(self, max_new_tokens: int | None, stop_at_code_end: bool = False) -> Self:
        """Published scores grade the whole reply, so by default it does not stop at a fence."""
        limit = max_new_tokens or EVAL_MAX_NEW_TOKENS
        changes = {"max_new_tokens": limit, "stop_at_code_end": stop_at_code_end}
        return self.model_copy(update=changes)

    @property
    def truncation(self) -> dict[str, float]:
        """Those of `top_k` and `top_p` that are on."""
        return self.model_dump(include={"top_k", "top_p"}, exclude_defaults=True)

    @pydantic.model_validator(mode="after")
    def _extra_body_applies(self) -> Self:
        if self.extra_body and not self.is_text_only:
            raise ValueError("sampling.extra_body needs sampling.engine=openai")
        for name, harmless in _FIELDS_OF_LARMS_OWN.items():
            if name in self.extra_body and self.extra_body[name] not in harmless:
                raise ValueError(
                    f"sampling.extra_body cannot change `{name}`, which larm relies on"
                )
        return self

    @pydantic.model_validator(mode="after")
    def _server_is_named(self) -> Self:
        if self.is_text_only and len(self.url) != 1:
            raise ValueError(
                "sampling.engine=openai needs one sampling.url, as http://host:port/v1"
            )
        if len({url.rstrip("/").removesuffix("/v1") for url in self.url}) < len(self.url):
            raise ValueError("sampling.url names one server twice")
        if not all(map(SERVER_URL.fullmatch, self.url)):
            raise ValueError(
                "write sampling.url as http://host:port/v1. It is stored with the run, so give a "
                "key only by OPENAI_API_KEY or VLLM_API_KEY"
            )
        for name in ("command", "server_args"):
            try:
                shlex.split(getattr(self, name))
            except ValueError as error:
                raise ValueError(f"sampling.{name}: {error}") from None
        return self


class SandboxConfig(Section):
    """How solutions are confined, and within which limits they run."""

    workers: Annotated[Count | None, MayChange()] = None
    """Per rank. By default the machine's cores are divided among its ranks."""
    timeout: Positive = 5.0
    """Seconds for one solution's tests. Waiting for a core is not counted."""
    memory_mb: Annotated[int, Field(ge=LEAST_MEMORY_MB)] = 1024
    """For one solution and its tests."""
    disk_mb: Count = 64
    """For all that one solution and its tests write."""
    processes: Annotated[int, Field(ge=3)] = 64
    """Processes and threads alive at once."""
    isolation: Annotated[
        Literal["auto", "landlock", "namespaces", "seccomp", "none"], MayChange()
    ] = "auto"
    """`seccomp` is a weaker fallback for containers. `none` runs code with your own rights."""
    python: str | None = None
    """Another Python, 3.11 or later, to run the tasks with its packages. It needs no larm."""
    url: Annotated[Names, MayChange()] = []
    """Grade on these `larm serve` servers, each as `http://host:port`, and not on this machine."""
    patience: Annotated[Positive, MayChange()] = 300.0
    """Seconds to keep trying while none of those servers answers."""

    @pydantic.field_validator("url")
    @classmethod
    def _plain_addresses(cls, urls: list[str]) -> list[str]:
        for url in urls:
            if "@" in url or "/token/" in url:
                raise ValueError("sandbox.url is stored with a run, so put the token in LARM_TOKEN")
            if not re.fullmatch(r"https?://[^\s/?#]+(/[^\s?#]*)?", url):
                raise ValueError(f"sandbox.url must look like http://host:port, not {url}")
        return [url.rstrip("/") for url in urls]

    def for_verdicts(self) -> dict[str, Any]:
        """The settings that a verdict can depend on."""
        return self.model_dump(exclude={"workers", "url", "patience"})


class ServeConfig(Section):
    """What `larm serve` accepts. Its `sandbox` settings are the most that a client can ask for."""

    queue: Count = 1024
    """With this many requests waiting, a new request is told to try again."""
    max_body_mb: Count = 64
    """A larger request is refused."""
    allow_anyone: bool = False
    """Without a token, serve other users of this machine too, and addresses beyond loopback."""


class RepairConfig(Section):
    """Letting the model see its failing tests and try again, in RL and in evaluation."""

    attempts: Count = 1
    """Replies in an episode, at most. The last one earns the reward."""
    shown_tests: Share = 0.5
    """The share of a task's tests that feedback may come from, where it has no `hidden_test`."""


class AgentConfig(Section):
    """Letting the model work in a shell, in RL and in evaluation."""

    turns: CountOrZero = 0
    """Above 0, the model works in a shell for up to this many turns."""
    timeout: Positive = 30.0
    """Seconds for one command. Waiting for a core is not counted."""
    disk_mb: Count = 256
    """For all that an episode's commands write. Their other limits are the sandbox's."""
    max_tokens: Count = 16_384
    """In RL, an episode ends at this length. In evaluation it ends with the model's context."""
    shown_tests: Share = 0.5
    """The share of a task's tests that the workspace holds. An issue's tests are all hidden."""
    workspaces: Annotated[Count, MayChange()] = 32
    """Open at once, for each rank or rollout worker. Further episodes wait for a place."""


class RayConfig(Section):
    """Workers that sample or grade on a Ray cluster."""

    address: str | None = None
    """`host:port` of a cluster, or `auto`. By default larm starts a local Ray."""
    rollout_workers: Count = 1
    """With `rl.rollouts=ray`. Each holds a copy of the model, or runs a vLLM of its own."""
    worker_cpus: Count = 1
    """Cores for each rollout worker. It also grades on them, unless there are graders."""
    worker_gpus: NonNegative | None = None
    """For each rollout worker: by default 1 if the learner is on a GPU, otherwise 0."""
    graders: CountOrZero = 0
    """Workers that only grade, for any command. With 0, whoever samples also grades."""
    grader_cpus: Count = 1
    """Cores for each grader, which must fit on one node."""
    patience: Positive = 600.0
    """Seconds to wait for Ray to start a worker, or to replace the last one."""


class EvalConfig(Section):
    """What `larm eval` scores."""

    split: Literal["train", "valid", "test"] = "test"
    """Tune on `valid`, and keep `test` for the end."""
    samples: Count = 8
    """Sampled replies per task."""
    limit: Count | None = None
    """Score only this many tasks: the same ones for every model and seed."""
    k: Annotated[list[Count], BeforeValidator(as_list)] = []
    """Which pass@k to report besides pass@1. By default the powers of 2, and `eval.samples`."""
    greedy: bool = True
    """Also score one greedy reply per task."""
    max_new_tokens: Count | None = None
    """Takes the place of `sampling.max_new_tokens` for a scored reply."""
    stop_at_code_end: bool = False
    """End a reply as RL does. It saves time where only the code is wanted, as for `sft.replies`."""
    benchmarks: Annotated[Names, MayChange("eval")] = []
    """Sources, written as in a mix, that `larm eval` and RL's validations score as well."""

    @pydantic.model_validator(mode="after")
    def _enough_samples(self) -> Self:
        if self.k and max(self.k) > self.samples:
            raise ValueError(
                f"pass@{max(self.k)} needs eval.samples of at least {max(self.k)}, "
                f"not {self.samples}"
            )
        return self


class Config(Section):
    """All the settings. Only `commands/` takes them whole."""

    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A hub id, a model folder, a checkpoint, an adapter, a finished run, or a server's model."""
    output_dir: Annotated[str | None, MayChange()] = None
    """`runs/<command>` by default."""
    seed: Seed = 0
    """For sampling, the order of tasks and new weights."""
    imports: Annotated[Names, MayChange()] = []
    """Modules or `.py` files to import first, so that the builders they register can be used."""
    device: Annotated[Literal["auto", "cpu", "cuda"], MayChange()] = "auto"
    """`auto` takes a GPU where there is one. `cuda` is an error where none can be used."""
    threads: Annotated[Count | None, MayChange()] = None
    """For training on a CPU, per rank. By default the cores are divided among the ranks."""
    rank_patience: Annotated[Positive, MayChange()] = 1800.0
    """Seconds that ranks wait for each other before the job fails. Verifying may take longer."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """`auto` is bf16 on a GPU that has it, otherwise fp32. Trained weights stay in fp32."""
    trackers: Annotated[
        list[Literal["tensorboard", "wandb", "mlflow"]], BeforeValidator(as_list), MayChange()
    ] = ["tensorboard"]
    """Where `sft` and `rl` copy their metrics. W&B and MLflow read their own variables."""
    data: DataConfig = DataConfig()
    chat: ChatConfig = ChatConfig()
    sampling: Annotated[SamplingConfig, UnusedBy("sft")] = SamplingConfig()
    sandbox: SandboxConfig = SandboxConfig()
    lora: Annotated[LoraConfig, UnusedBy("eval")] = LoraConfig()
    sft: Annotated[SftConfig, UnusedBy("eval", "rl")] = SftConfig()
    rl: Annotated[RlConfig, UnusedBy("eval", "sft")] = RlConfig()
    teacher: Annotated[TeacherConfig, UnusedBy("eval", "sft")] = TeacherConfig()
    repair: Annotated[RepairConfig, UnusedBy("sft")] = RepairConfig()
    agent: Annotated[AgentConfig, UnusedBy("sft")] = AgentConfig()
    eval: Annotated[EvalConfig, UnusedBy("sft", "rl")] = EvalConfig()
    ray: Annotated[RayConfig, MayChange()] = RayConfig()
    serve: Annotated[ServeConfig, UnusedBy()] = ServeConfig()

    @property
    def has_rollout_workers(self) -> bool:
        """Whether RL's groups come from a dispatcher's workers, and not from the ranks."""
        return self.rl.rollouts != "local" or len(self.sampling.url) > 1

    @property
    def evaluation_sampling(self) -> SamplingConfig:
        """How `larm eval` draws its replies."""
        limit = self.eval.max_new_tokens or self.sampling.max_new_tokens
        # A chat server's text is never cut, and an agent's block of Python is no answer.
        can_stop = not (self.sampling.is_text_only or self.agent.turns)
        return self.sampling.for_evaluation(limit, self.eval.stop_at_code_end and can_stop)

    @property
    def longest_episode_prompt(self) -> int:
        """The most ids that a turn begins with in training, unless the context is shorter."""
        prompt, reply = self.data.max_prompt_tokens, self.sampling.token_limit
        if self.agent.turns:
            return max(prompt, self.agent.max_tokens - reply)
        return prompt + (self.repair.attempts - 1) * (reply + _FEEDBACK_TOKENS)

    def sections_unused_by(self, command: str) -> set[str]:
        """Training reads an evaluation's settings only where it holds an evaluation of its own."""
        unused = self.marked(UnusedBy, command)
        if command == "sft" and self.sft.samples_first:
            return unused - {"sampling", "agent"}
        if command == "rl" and self.eval.benchmarks:
            return unused - {"eval"}
        return unused

    @pydantic.model_validator(mode="after")
    def _agent_can_work(self) -> Self:
        if self.agent.turns and self.repair.attempts > 1:
            raise ValueError("agent.turns and repair.attempts each decide the turns. Set only one")
        if self.agent.turns and self.sandbox.url:
            raise ValueError(
                "an agent's commands run on this machine, and sandbox.url says that no code may. "
                "Leave out agent.turns or sandbox.url"
            )
        return self

    @pydantic.model_validator(mode="after")
    def _one_place_to_grade(self) -> Self:
        if self.sandbox.url and self.ray.graders:
            raise ValueError("sandbox.url and ray.graders each say where to grade. Set only one")
        return self
