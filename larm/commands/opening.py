"""Opens the parts that `sft`, `rl` and `eval` begin with."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType

from transformers import PreTrainedConfig

from larm.common import user_code
from larm.common.config import Config, DataConfig
from larm.common.errors import UserError
from larm.common.logging import logger
from larm.common.records import Task
from larm.data.builders.base_builder import BaseDatasetBuilder
from larm.data.builders.detection import builder_for, check_own_parts_apply, env_owner
from larm.data.envs.base_env import Env
from larm.data.envs.kodcode_env import KodCodeEnv
from larm.data.managers import Managers, check_turns_apply, new_env
from larm.data.preparation import MANY_TASKS, Prepared, prepare
from larm.data.reference_check import check_references
from larm.data.task_table import TaskTable
from larm.judge.analysis.shown_tests import report_tasks_without_feedback
from larm.judge.opening import open_judge
from larm.models.loading import ModelSource, find_model
from larm.models.provenance import Prompting, Provenance, trained_on
from larm.runtime.context import RunContext
from larm.runtime.hardware import Hardware
from larm.runtime.interruption import StopRequest
from larm.runtime.run_folder import VLLM_WEIGHTS, RunFolder, model_in, vllm_log
from larm.sampling.base import BaseSampler, OneRank
from larm.sampling.builtin.sampler import BuiltinSampler
from larm.sampling.openai.sampler import OpenAiSampler, ServersChat
from larm.sampling.vllm.sampler import VllmSampler
from larm.sandbox import snapshots
from larm.training.checkpoints import TrainingJob, checkpoint_to_resume


@dataclasses.dataclass(frozen=True)
class CommandContext(RunContext):
    """Adds the builder, and what a command makes of it for the layers below: tasks and managers."""

    builder: BaseDatasetBuilder

    @functools.cached_property
    def env(self) -> Env:
        """Is only asked how it poses tasks. Making it shows that its workspaces can be had."""
        if self.folder.command == "sft":
            return KodCodeEnv(self.sandbox)
        return new_env(self.folder.config, self.builder, self.sandbox, "all")

    def managers(self, sampler: BaseSampler) -> Managers:
        """Returns what makes the builder's env and interaction manager, for this sampler."""
        return Managers(self.folder.config, self.builder, self.sandbox, sampler)

    def tasks(
        self,
        mode: str,
        splits: Sequence[str],
        max_new_tokens: int = 0,
        needed: Mapping[str, int | None] | None = None,
        lazily: bool = False,
    ) -> Prepared:
        """Prepared by the first rank alone, less those that are unfair or leave no room to reply.

        With `lazily`, the caller checks a large train split's prompts itself as it draws them,
        and verifies the tasks of the `deferred` sources.
        """
        most, cause = self._longest_prompt(max_new_tokens)

        def work() -> Prepared:
            check_references(self.builder, "train", self.sandbox)
            prepared = prepare(self.builder, mode, self.sandbox, splits, needed, may_defer=lazily)
            prepared.drop_unfair()
            for split, tasks in prepared.splits.items():
                if not (lazily and split == "train" and len(tasks) > MANY_TASKS):
                    too_long = (not self.fits(task, max_new_tokens) for task in tasks)
                    prepared.drop_if(split, too_long, f"prompt longer than {cause} ({most})")
            if mode == "rl" and self.folder.config.repair.attempts > 1:
                report_tasks_without_feedback(prepared.splits, self.folder.config.repair)
            return prepared

        return self._on_all_ranks(work)

    def tasks_to_score(self, split: str, limit: int | None) -> Prepared:
        """Unlike training, this keeps long prompts: a score without them would be too high."""
        data, config = self.builder.config, self.folder.config
        is_users_limit = data.max_prompt_tokens != DataConfig().max_prompt_tokens

        def work() -> Prepared:
            check_references(self.builder, split, self.sandbox)
            prepared = prepare(self.builder, "rl", self.sandbox, [split], {split: limit})
            if is_users_limit:
                tasks = prepared.splits[split]
                too_long = (not task.benchmark and not self.fits(task) for task in tasks)
                reason = f"prompt longer than data.max_prompt_tokens ({data.max_prompt_tokens})"
                prepared.drop_if(split, too_long, reason)
            if config.repair.attempts > 1:
                report_tasks_without_feedback(prepared.splits, config.repair)
            return prepared

        return self._on_all_ranks(work)

    def fits(self, task: Task, max_new_tokens: int = 0) -> bool:
        """Whether the task's prompt is short enough, and leaves room for so long a reply."""
        most, _ = self._longest_prompt(max_new_tokens)
        return len(self.source.chat.encode_prompt(self.env.posed(task).chat)) <= most

    def _on_all_ranks(self, work: Callable[[], Prepared]) -> Prepared:
        """The first rank prepares the tasks. Ranks on other machines get their snapshots too."""
        hardware = self.hardware
        prepared = hardware.from_main(work, is_slow=True)
        for snapshot in hardware.from_main(prepared.snapshots) if hardware.ranks > 1 else ():
            if hardware.any(not snapshots.is_stored(snapshot)):
                bundle = hardware.from_main(functools.partial(snapshots.bundle, [snapshot]))
                hardware.on_all(functools.partial(snapshots.add_bundle, bundle))
        return prepared

    def _longest_prompt(self, max_new_tokens: int) -> tuple[int, str]:
        """In tokens, with what sets that limit."""
        most, cause = self.builder.config.max_prompt_tokens, "data.max_prompt_tokens"
        if max_new_tokens and (length := self.source.context_length):
            room = length - max_new_tokens
            if room < 1:
                raise UserError(
                    f"sampling.max_new_tokens must be under the model's context, {length}."
                )
            if room < most:
                most, cause = room, "the model's context leaves after sampling.max_new_tokens"
        return most, cause


def prompted_as_trained(config: Config, model: str | None = None) -> Config:
    """Fills in the prompt settings that the user left open from those that the model remembers."""
    remembered = Prompting.of(model or model_in(config.model))
    chat, data = config.chat, config.data
    if "system" not in chat.model_fields_set:
        chat = chat.model_copy(update={"system": remembered.chat.system})
    chat = chat.model_copy(update={"options": remembered.chat.options | chat.options})
    if "instruction" not in data.model_fields_set and remembered.instruction is not None:
        data = data.model_copy(update={"instruction": remembered.instruction})
    if (chat.model_dump(), data.instruction) != (config.chat.model_dump(), config.data.instruction):
        logger.info("Prompting the model as it was trained, where no setting says otherwise.")
    return config.model_copy(update={"chat": chat, "data": data})


@contextlib.contextmanager
def open_context(
    config: Config, command: str, model: str | None = None
) -> Iterator[CommandContext]:
    builder = builder_for(config.data)
    check_own_parts_apply(builder)
    hardware = Hardware(config.device, config.precision, config.threads, config.rank_patience)
    folder = RunFolder(config.model_copy(update={"data": builder.config}), command)
    sampling = folder.config.sampling
    if command != "sft":  # It samples nothing.
        if sampling.url and not sampling.uses_server:
            raise UserError("sampling.url needs sampling.engine=vllm or sampling.engine=openai.")
        check_turns_apply(builder, config)

    def claim() -> int | None:
        folder.claim()
        return folder.finished_steps

    try:
        folder.finished_steps = hardware.from_main(claim)
        if sampling.is_text_only and command != "sft":
            name = config.model
            source = ModelSource(name, name, PreTrainedConfig(), ServersChat(config.chat))
        else:
            source = find_model(model or model_in(config.model), config.chat)
        for name in source.chat.unused_options():
            logger.warning("chat.options.%s does nothing: the chat template never reads it.", name)
        if command != "eval":
            source.warn_if_changed(folder.origin)
            folder.origin = folder.origin or source.origin()
        logger.info("%s on %s, writing to %s", config.model, hardware, folder.path)
        with open_judge(config.sandbox, config.ray) as judge:
            yield CommandContext(hardware, folder, judge, source, StopRequest(folder), builder)
    finally:
        folder.release()


@contextlib.contextmanager
def on_other_data(context: CommandContext, config: Config) -> Iterator[CommandContext]:
    """For one more evaluation of the same model, with the tasks and the folder of `config`."""
    builder = builder_for(config.data)
    check_own_parts_apply(builder)
    folder = RunFolder(config.model_copy(update={"data": builder.config}), "eval")
    try:
        context.hardware.from_main(folder.claim)
        yield dataclasses.replace(context, folder=folder, builder=builder)
    finally:
        folder.release()


def open_sampler(
    config: Config, command: str, hardware: Hardware, folder: Path
) -> contextlib.closing[BaseSampler]:
    """Returns the command's one sampler, which holds no weights yet."""
    sampling = config.sampling
    # Rollout workers are busy with the next steps, so such a run validates on its own devices.
    if not sampling.uses_server or (command == "rl" and config.has_rollout_workers):
        return contextlib.closing(BuiltinSampler(sampling, hardware))
    if sampling.is_text_only:
        return contextlib.closing(OpenAiSampler(sampling))
    log = vllm_log(folder, hardware.rank)
    return contextlib.closing(new_vllm_sampler(config, command, hardware, folder, log))


def new_vllm_sampler(
    config: Config, command: str, hardware: Hardware, folder: Path, log: Path, url: str = ""
) -> VllmSampler:
    """All ranks share it, unless RL has rollout workers. `url` picks one worker's server."""
    is_worker = command == "rl" and config.has_rollout_workers
    evaluates = command == "eval" or (config.eval.benchmarks and not is_worker)
    return VllmSampler(
        config.sampling.model_copy(update={"url": [url]}) if url else config.sampling,
        OneRank(hardware) if is_worker else hardware,
        folder / VLLM_WEIGHTS,
        log,
        None if evaluates else config.longest_episode_prompt,
        is_replaceable=bool(url),
    )


def training_job(
    context: CommandContext,
    tasks: TaskTable,
    fingerprint: str,
    own_modules: list[ModuleType],
    functions: Mapping[str, object] | None = None,
    teacher: ModelSource | None = None,
) -> TrainingJob:
    """A run is warned of changes to the user's `own_modules`, builder, functions and teacher."""
    builder, source = context.builder, context.source
    classes = type(env_owner(builder)), builder.get_env_cls(), builder.get_generation_manager_cls()
    modules = user_code.with_helpers(own_modules + user_code.modules_defining(*classes))
    code = user_code.fingerprints(modules)
    code |= {name: user_code.function_fingerprint(f) for name, f in (functions or {}).items()}
    if teacher:
        code["teacher.model"] = teacher.origin()["weights"]

    def find() -> TrainingJob:
        checkpoint = checkpoint_to_resume(context.folder, tasks, fingerprint, code)
        prompting = Prompting(chat=source.chat.settings, instruction=tasks[0].own_instruction)
        provenance = Provenance(trained_on(source.name, tasks.sketches()), prompting)
        return TrainingJob(provenance, fingerprint, code, checkpoint)

    return context.hardware.from_main(find)
