"""`larm rl`: builds the learner, the source of rollouts and the loop that joins them."""

import contextlib
import dataclasses
import functools
import math
import random
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType

import torch

from larm.commands.opening import (
    CommandContext,
    open_context,
    open_sampler,
    prompted_as_trained,
    training_job,
)
from larm.commands.rollouts import check_rollout_settings, check_servers, open_rollouts
from larm.common import prompts, user_code
from larm.common.config import ALGORITHMS, Config, DataConfig, LoraConfig
from larm.common.errors import UserError
from larm.common.logging import logger
from larm.common.records import Task
from larm.common.seeds import content_id_of_all, derive_seed
from larm.data.benchmark_sources import benchmark_data
from larm.data.builders.detection import builder_for, check_own_parts_apply
from larm.data.preparation import Prepared, fixed_sample
from larm.data.quality.verification import DrawnTasks
from larm.data.task_table import TaskTable
from larm.judge.opening import prepare_ray
from larm.models import provenance
from larm.models.chat import Chat
from larm.models.critics import new_critic
from larm.models.loading import ModelSource, checkpoint_activations, load_model, load_to_train
from larm.models.memory import memory_of
from larm.reporting.diagnoses import LiveWarnings
from larm.runtime.context import RunContext
from larm.runtime.estimates import FEWEST_MICRO_BATCH_TOKENS, RlMemory, Shape
from larm.runtime.run_folder import checkpoint_folders, model_in
from larm.sampling.base import BaseSampler
from larm.sampling.openai.sampler import cannot_train
from larm.training.algorithms import algorithm_class
from larm.training.algorithms.distill import Teacher, WithTeacher
from larm.training.checkpoints import Checkpoints, restore_critic
from larm.training.curriculum import Curriculum
from larm.training.learner import Learner, Models
from larm.training.loop import OnStep, RlLoop
from larm.training.reward_functions import (
    Function,
    RewardFunctions,
    load_reward_functions,
    named_functions,
)
from larm.training.rewards import ONE_PROCESS, Rewards
from larm.training.teachers import LocalTeacher, ServedTeacher, find_teacher
from larm.training.trackers import check_trackers, open_trackers
from larm.training.validation import BenchmarkScorer, TestSet, Validator

_MOST_REFERENCES = 2000
_SHARE_TO_FIT = 0.95
_OUTLIER_FACTOR = 4  # So that one huge reference does not decide the limit that is suggested.


def train_rl(
    config: Config, reward_funcs: Sequence[Function] = (), on_step: OnStep | None = None
) -> None:
    """Runs RL, or continues it. `reward_funcs` follow those that the settings name."""
    config, given = with_reward_funcs(config, reward_funcs)
    check_rl_settings(config, given)
    config = prompted_as_trained(config)
    warnings = LiveWarnings(config.rl)
    with open_context(config, "rl") as context, contextlib.ExitStack() as stack:
        if (context.folder.finished_steps or 0) >= config.rl.steps:
            context.hardware.from_main(lambda: _check_same_functions(context.folder.path, given))
            logger.info("This run has finished. To train further, raise rl.steps.")
            _restore_warnings(warnings, context)
        else:
            _build_loop(config, context, stack, warnings, given).train(on_step)
    # Only now, because trackers and servers print as they close.
    warnings.log_remaining()


def with_reward_funcs(
    config: Config, reward_funcs: Sequence[Function]
) -> tuple[Config, dict[str, Function]]:
    """Lists the functions in the settings, so that the run is not continued without them."""
    given = named_functions(config.rl, reward_funcs)
    entries = [*dict.fromkeys([*config.rl.reward_funcs, *given])]
    rl = config.rl.model_copy(update={"reward_funcs": entries})
    return config.model_copy(update={"rl": rl}), given


def check_rl_settings(config: Config, given: Mapping[str, Function] | None = None) -> None:
    """Raises now what would otherwise be found only after verifying the tasks."""
    if config.sampling.is_text_only:
        raise cannot_train()
    check_rollout_settings(config)
    if not config.sampling.temperature:
        raise UserError("RL needs replies that differ. Set sampling.temperature above 0.")
    if truncation := config.sampling.truncation:
        raise UserError(
            f"sampling.{next(iter(truncation))} is for evaluation only. RL must sample from the "
            "distribution that it trains, so give this setting to `larm eval` alone."
        )
    if config.rl.algorithm == "distill" and not config.teacher.model:
        raise UserError("rl.algorithm=distill needs teacher.model.")
    if config.teacher.url and config.sampling.temperature > 1:
        raise UserError("With teacher.url, sampling.temperature can be at most 1.")
    benchmark_data(config.eval.benchmarks, DataConfig())
    check_trackers(config.trackers)
    load_reward_functions(config.rl, given or {})
    algorithm_class(config.rl)(config.rl)
    if config.rl.rollouts == "ray":
        prepare_ray(config.ray)


def check_reference_lengths(config: Config, context: RunContext, tasks: TaskTable) -> None:
    """Warns, on the first rank, if the tasks' references do not fit in one of RL's replies."""
    if context.hardware.is_main and not config.agent.turns:
        limit = config.sampling.token_limit
        warn_of_long_references(tasks, context.source.chat, limit, config.seed)


def warn_of_long_references(tasks: TaskTable, chat: Chat, limit: int, seed: int) -> None:
    """Each reference counts as a fenced reply. Of many tasks, only a sample is tokenised."""
    draws = random.Random(derive_seed(seed, "references"))
    sample = tasks.take(sorted(draws.sample(range(len(tasks)), min(len(tasks), _MOST_REFERENCES))))
    replies = filter(None, map(prompts.fenced, sample.column("solution")))
    encoded = map(chat.encode_reply, replies)
    # The token that ends the turn does not count: the code is whole before it.
    lengths = sorted(sum(token not in chat.stop_ids for token in ids) for ids in encoded)
    too_long = sum(length > limit for length in lengths)
    if not too_long:
        return
    enough = lengths[math.ceil(_SHARE_TO_FIT * len(lengths)) - 1]
    if enough <= limit:
        enough = min(lengths[-1], _OUTLIER_FACTOR * limit)
    logger.warning(
        "%d of %d reference solutions%s are longer than RL's limit of %d tokens, so replies like "
        "them would be cut off. sampling.max_new_tokens=%d would fit %d of the %d, with no room "
        "for prose or reasoning.",
        too_long,
        len(lengths),
        f" (a sample of the {len(tasks)} training tasks)" if len(sample) < len(tasks) else "",
        limit,
        enough,
        sum(length <= enough for length in lengths),
        len(lengths),
    )


def _build_loop(
    config: Config,
    context: CommandContext,
    stack: contextlib.ExitStack,
    warnings: LiveWarnings,
    given: Mapping[str, Function],
) -> RlLoop:
    """`stack` closes what is opened here."""
    rl, hardware, folder = config.rl, context.hardware, context.folder
    check_servers(config, hardware)
    sampler = stack.enter_context(open_sampler(folder.config, "rl", hardware, folder.path))
    context.sandbox.check()
    teacher = _teacher_source(config, context)
    prepared = _tasks(config, context)
    train = prepared.require("train")
    check_reference_lengths(config, context, train)
    valid = fixed_sample(prepared.splits.get("valid", []), rl.valid_limit)
    functions = None
    if loaded := load_reward_functions(rl, given):
        functions = RewardFunctions(loaded, train, config.chat.system, rl, bool(config.agent.turns))
        stack.callback(functions.close)
    fingerprint = hardware.from_main(lambda: _fingerprint(train, with_columns=bool(loaded)))
    job = training_job(context, train, fingerprint, _users_modules(config, given), given, teacher)
    if job.checkpoint and (step := provenance.read_record(job.checkpoint)["step"]) > rl.steps:
        raise UserError(f"{folder.path} is already at step {step}, so rl.steps cannot be less.")
    benchmarks = None
    if config.eval.benchmarks and rl.validate_every:
        test_sets = _test_sets(config, context, sampler)
        benchmarks = BenchmarkScorer(context, sampler, test_sets, job.provenance.trained_on)
    fits = functools.partial(context.fits, max_new_tokens=config.sampling.token_limit)
    prioritised = rl.curriculum == "prioritised"
    verified = _verifier(config, context, prepared)
    curriculum = Curriculum(train, config.seed, prioritised, prepared.weights, fits, verified)
    if hardware.device.type == "cuda" and not rl.micro_batch_tokens:
        tokens = rl_memory(config, context).micro_batch_tokens()
        logger.info("Micro-batches of up to %d tokens fit this GPU.", tokens)
        rl = rl.model_copy(update={"micro_batch_tokens": tokens})
    algorithm = algorithm_class(rl)(rl)
    if teacher:
        scorer = _teacher(config, context, teacher, rl.micro_batch_tokens)
        algorithm = WithTeacher(algorithm, scorer, config.teacher.weight)
    learner = Learner(algorithm, config.sampling, config.seed, hardware)
    stack.callback(learner.close)
    rollouts = open_rollouts(config, context, learner, curriculum, prepared, sampler, stack)
    learner.start(load_models(config, context, job.checkpoint), Checkpoints(context, job))
    if hardware.is_main:
        folder.start()
        folder.rewind(learner.step)
    names = config.trackers if hardware.is_main else []
    trackers = stack.enter_context(open_trackers(names, folder, learner.step))

    validator = None
    if valid:
        validator = Validator(context, sampler, context.managers(sampler), valid)
    if trackers.started and learner.critic:
        from larm.reporting.critic_plots import critic_figures

        trackers.draw = functools.partial(critic_figures, gamma=rl.gamma)
    loop = RlLoop(
        context,
        rl,
        learner,
        rollouts,
        Rewards(rl, functions, hardware),
        curriculum,
        validator,
        benchmarks,
        trackers,
        warnings,
    )
    if job.checkpoint:
        loop.restore(job.checkpoint)
        _restore_warnings(warnings, context)
    return loop


def rl_memory(config: Config, context: RunContext, prompt_tokens: int = 0) -> RlMemory:
    """All ranks must call it, and all get the same answer."""
    hardware, rl = context.hardware, config.rl
    card = None
    if hardware.device.type == "cuda":
        card = min(hardware.gather_shares([memory_of(hardware.device)]))
    shape = Shape.of(context.source, config.lora, hardware.dtype)
    models = 2 if algorithm_class(rl).needs_critic and rl.critic == "separate" else 1
    shards = hardware.ranks if hardware.shards else 1
    teacher_bytes = 0.0
    if (teacher := _teacher_source(config, context)) and not config.teacher.url:
        teachers = Shape.of(teacher, LoraConfig(), hardware.dtype)
        teacher_bytes = teachers.weights * teachers.number_bytes
    return RlMemory(shape, config, prompt_tokens, card, shards, models, teacher_bytes)


def _teacher_source(config: Config, context: RunContext) -> ModelSource | None:
    model = config.teacher.model
    return find_teacher(config, model_in(model), context.source) if model else None


def _teacher(
    config: Config, context: RunContext, source: ModelSource, tokens: int | None
) -> Teacher:
    if config.teacher.url:
        return ServedTeacher(config, context.source, context.hardware)
    tokens = tokens or FEWEST_MICRO_BATCH_TOKENS
    return LocalTeacher(source, context.hardware, config.sampling.temperature, tokens)


def _check_same_functions(run: Path, given: Mapping[str, Function]) -> None:
    """Or else a sweep that forgets `output_dir` would get its first results for all."""
    if not (given and (checkpoints := checkpoint_folders(run))):
        return
    before = provenance.read_record(checkpoints[max(checkpoints)]).get("code", {})
    for name, function in given.items():
        if before.get(name) not in (None, user_code.function_fingerprint(function)):
            raise UserError(
                f"{run} has finished with another reward function than this {name}. Choose "
                "another output_dir, or raise rl.steps to go on with the new one."
            )


def _restore_warnings(warnings: LiveWarnings, context: RunContext) -> None:
    context.hardware.from_main(lambda: warnings.restore(context.folder.path), is_slow=True)


def _tasks(config: Config, context: CommandContext) -> Prepared:
    rl, max_new_tokens = config.rl, config.sampling.token_limit
    splits = ["train", "valid"] if rl.validate_every else ["train"]
    prepared = context.tasks("rl", splits, max_new_tokens, {"valid": rl.valid_limit}, lazily=True)
    prepared.drop_if("train", prepared.splits["train"].column("defect"), "fails verification")
    if not rl.single_process_tasks:
        prepared.drop_if("train", prepared.splits["train"].column("single_process"), ONE_PROCESS)
    return prepared


def _test_sets(config: Config, context: CommandContext, sampler: BaseSampler) -> dict[str, TestSet]:
    shared = DataConfig(verify=config.data.verify, instruction=config.data.instruction)
    test_sets, limit = {}, config.eval.limit
    for name, data in benchmark_data(config.eval.benchmarks, shared).items():
        on_benchmark = dataclasses.replace(context, builder=builder_for(data))
        check_own_parts_apply(on_benchmark.builder)
        tasks = on_benchmark.tasks_to_score("test", limit).require("test")
        test_sets[name] = TestSet(fixed_sample(tasks, limit), on_benchmark.managers(sampler))
    return test_sets


def _verifier(
    config: Config, context: RunContext, prepared: Prepared
) -> Callable[[list[Task]], Sequence[Task | None]]:
    """The first rank decides for all. With rollout workers it is the only one that draws."""
    if not prepared.deferred:
        return lambda tasks: tasks
    drawn = DrawnTasks(prepared.deferred, context.sandbox, config.rl.single_process_tasks)
    if config.has_rollout_workers:
        return drawn.verified
    return lambda tasks: context.hardware.from_main(lambda: drawn.verified(tasks), is_slow=True)


def _users_modules(config: Config, given: Mapping[str, Function]) -> list[ModuleType]:
    rl = config.rl
    in_files = [entry for entry in rl.reward_funcs if entry not in given]
    modules = [user_code.module_of(entry, "rl.reward_funcs") for entry in in_files]
    if rl.algorithm not in ALGORITHMS:
        modules.append(user_code.module_of(rl.algorithm, "rl.algorithm"))
    return modules + user_code.import_modules(config.imports)


def _fingerprint(tasks: TaskTable, with_columns: bool) -> str:
    """Hashes the task fields that affect rewards, so that a run is not resumed on other tasks."""
    names = ["prompt", "test", *Task.EXTRAS]
    if with_columns:
        names.append("own_columns")
    rows = zip(*map(tasks.column, names), strict=True)
    return content_id_of_all("".join(map(str, filter(None, row))) for row in rows)


def load_models(config: Config, context: RunContext, checkpoint: Path | None) -> Models:
    """Loads what the learner trains: from the checkpoint if there is one, or else anew."""
    rl, hardware = config.rl, context.hardware
    torch.manual_seed(config.seed)  # Every rank starts from the same new weights.
    source = context.source.with_weights_of(checkpoint) if checkpoint else context.source
    policy = load_to_train(source, config.lora, hardware.frozen_dtype)
    if rl.activation_checkpointing:
        checkpoint_activations(policy)
    critic = None
    if algorithm_class(rl).needs_critic:
        critic = new_critic(rl, policy, context.source, config.lora)
        if checkpoint:
            restore_critic(critic, checkpoint)
    return Models(policy, critic, load_model(context.source, policy.dtype) if rl.kl_coef else None)
