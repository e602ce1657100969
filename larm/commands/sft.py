"""`larm sft`: chooses the examples, loads the model, and hands both to the trainer."""

import torch
from transformers import PreTrainedModel

from larm.commands.evaluate import evaluate
from larm.commands.opening import CommandContext, open_context, prompted_as_trained, training_job
from larm.common.config import Config, DataConfig, EvalConfig, RepairConfig, SftConfig
from larm.common.errors import UserError
from larm.common.logging import logger
from larm.common.seeds import content_id_of_all
from larm.data.preparation import Prepared
from larm.data.task_table import TaskTable
from larm.evaluation.results import RESULTS, SAMPLES
from larm.evaluation.scores import read_replies
from larm.models import provenance
from larm.models.loading import load_to_train
from larm.runtime.run_folder import OWN_REPLIES, model_in
from larm.training.sft.episodes import recorded_episodes
from larm.training.sft.examples import examples
from larm.training.sft.rejection_sampling import (
    is_worth_teaching,
    reply_sources,
    with_rejection_samples,
)
from larm.training.sft.trainer import check_sft_settings, fine_tune, trainer_settings
from larm.training.trackers import check_trackers, open_trackers


def train_sft(config: Config) -> None:
    check_sft_settings(config.sft)
    reply_sources(config.sft.replies)
    check_trackers(config.trackers)
    config = prompted_as_trained(config)
    with open_context(config, "sft") as context:
        finished = context.folder.finished_steps
        if finished is not None and finished >= (config.sft.max_steps or 0):
            logger.info("This run has finished. To train further, raise sft.max_steps.")
            return
        if config.sft.samples_first:
            sft = config.sft.model_copy(update={"replies": _own_replies(config, context)})
            config = config.model_copy(update={"sft": sft})
        _train(config, context)


def _own_replies(config: Config, context: CommandContext) -> list[str]:
    """Samples them as RL would, into a folder of the run's, unless an earlier start did."""
    folder, sft, hardware = context.folder.path / OWN_REPLIES, config.sft, context.hardware
    if not hardware.from_main((folder / RESULTS).exists):
        hardware.from_main(context.folder.start)
        settings = EvalConfig(
            split="train",
            limit=sft.sampled_tasks,
            samples=sft.samples_per_task,
            greedy=False,
            max_new_tokens=config.sampling.token_limit,
            stop_at_code_end=True,
        )
        changes = {"output_dir": str(folder), "model": model_in(config.model), "eval": settings}
        evaluate(config.model_copy(update=changes | {"repair": RepairConfig()}))
    if hardware.from_main(lambda: any(map(is_worth_teaching, read_replies(folder / SAMPLES)))):
        return [str(folder)]
    logger.warning("No whole reply of the model's passes, so it is taught the references.")
    return []


def taught_tasks(
    sft: SftConfig, context: CommandContext, splits: list[str], lazily: bool
) -> Prepared:
    """With `sft.replies` or `sft.episodes`, the train split has a row for each that is chosen."""
    builder, hardware = context.builder, context.hardware

    def read() -> Prepared:
        builder.use_judge(context.sandbox)
        names_data = builder.config.source or builder.config.name != DataConfig().name
        return recorded_episodes(sft.episodes, builder.build_tasks("rl") if names_data else {})

    def choose() -> TaskTable:
        return with_rejection_samples(prepared, sft, builder.get_env_cls()(context.sandbox, "all"))

    if sft.episodes:
        return hardware.from_main(read, is_slow=True)
    prepared = context.tasks("sft", splits, lazily=lazily)
    if sft.replies:
        # Passing replies are scarce. To fill a share, some would be left out and others repeated.
        if weights := prepared.weights:
            sources = prepared.splits["train"].column("mix_source")
            prepared.drop_if("train", (not weights[name] for name in sources), "data.weights is 0")
            prepared.weights = {}
        prepared.splits["train"] = hardware.from_main(choose, is_slow=True)
    return prepared


def _train(config: Config, context: CommandContext) -> None:
    hardware, folder, source = context.hardware, context.folder, context.source
    settings = trainer_settings(config.sft, config.seed, hardware, folder.checkpoints)
    splits = ["train"] if settings.eval_strategy == "no" else ["train", "valid"]
    lazily = not settings.packing  # Packing needs every example's length.
    if config.sft.episodes and "valid" in splits:
        raise UserError("sft.episodes has no valid split, so leave out sft.eval_strategy.")
    prepared = taught_tasks(config.sft, context, splits, lazily)
    datasets = {split: examples(context, prepared, split, settings, lazily) for split in splits}
    tasks = prepared.splits["train"]
    texts = zip(tasks.column("prompt"), tasks.column("completion"), strict=True)
    fingerprint = content_id_of_all(map("".join, texts))
    job = training_job(context, tasks, fingerprint, own_modules=[])

    def load() -> PreTrainedModel:
        torch.manual_seed(config.seed)
        return load_to_train(source, config.lora, hardware.frozen_dtype)

    done = provenance.read_record(job.checkpoint)["step"] if job.checkpoint else 0
    model = load()
    if hardware.is_main:
        folder.start()
    with open_trackers(config.trackers if hardware.is_main else [], folder, done) as trackers:
        fine_tune(context, model, load, settings, datasets, job, trackers)
