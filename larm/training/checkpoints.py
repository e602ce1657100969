"""Saves and seals checkpoints, and finds and restores the newest that a run can continue from.

Nothing here needs unpickling.
"""

import shutil
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import PreTrainedModel

from larm.common.errors import LarmError, UserError
from larm.common.logging import logger
from larm.common.records import Task
from larm.common.text_files import DamagedFile
from larm.judge.version import judge_version
from larm.models.provenance import RECORD, SKETCHES, Provenance, read_record, share_trained_on
from larm.models.saving import MODEL_FILES, replacing_folder, save_final, save_model
from larm.runtime.context import RunContext
from larm.runtime.run_folder import RunFolder, checkpoint_folders, step_name
from larm.training import sharding

_OPTIMIZER, _CRITIC = "optimizer.safetensors", "critic.safetensors"
# The tokenizer is not among them: a continued run takes it from the model that it began with.
_NEEDED_TO_RESUME = (
    *MODEL_FILES,
    _CRITIC,
    "optimizer*",
    "scheduler.pt",
    "scaler.pt",
    "rng_state*",
    "trainer_state.json",
    "pytorch_model*",
)


@dataclass(frozen=True)
class TrainingJob:
    """What a run trains on, and the checkpoint that it continues from, if any."""

    provenance: Provenance
    tasks: str
    """A fingerprint of them, so that a run is never continued on others."""
    code: dict[str, str]
    """A fingerprint of each of the user's files that has a part in the run, and of the teacher."""
    checkpoint: Path | None = None

    def seal(self, folder: Path, **facts: Any) -> None:
        files = [file for file in sorted(folder.iterdir()) if file.is_file()]
        checksums = {file.name: _checksum(file) for file in files if file.name != RECORD}
        self.provenance.write(
            folder,
            **facts,
            tasks=self.tasks,
            code=self.code,
            judge=judge_version(),
            checksums=checksums,
        )


def checkpoint_to_resume(
    run: RunFolder, tasks: Sequence[Task], fingerprint: str, code: dict[str, str]
) -> Path | None:
    """The newest intact one. Damaged ones are set aside, but only once nothing else is wrong."""
    intact, damaged = None, {}
    for folder in reversed(checkpoint_folders(run.path).values()):
        try:
            check_files(folder, _NEEDED_TO_RESUME)
        except DamagedFile as error:
            damaged[folder] = error
        else:
            intact = folder
            break
    if intact:
        _check_tasks(intact, tasks, fingerprint)
        _warn_of_changed_code(intact, code)
    elif run.finished_steps is not None:
        raise UserError(
            f"{run.path} has finished, and holds no checkpoint to continue from. "
            f"Set model={run.final} and choose another output_dir."
        )
    for folder, cause in damaged.items():
        aside = folder.with_name(f".damaged-{folder.name}")
        logger.warning("%s is damaged, so it is set aside as %s. %s", folder, aside.name, cause)
        shutil.rmtree(aside, ignore_errors=True)
        folder.rename(aside)
    return intact


def check_files(folder: Path, patterns: tuple[str, ...]) -> None:
    """Raises `DamagedFile` if a sealed file that matches is missing or has changed."""
    checksums = read_record(folder).get("checksums")
    if not isinstance(checksums, dict):
        raise DamagedFile(f"{folder / RECORD} holds no checksums.")
    for name, expected in checksums.items():
        file = folder / name
        try:
            if any(map(file.match, patterns)) and _checksum(file) != expected:
                raise DamagedFile(f"{file} has changed since it was saved.")
        except FileNotFoundError:
            raise DamagedFile(f"{file} is missing.") from None
        except OSError as error:
            raise LarmError(
                f"Cannot read {file}: {error.strerror or error}. Nothing has been moved; "
                "run the same command again once it can be read."
            ) from None


def _check_tasks(checkpoint: Path, tasks: Sequence[Task], fingerprint: str) -> None:
    record = read_record(checkpoint)
    if record["tasks"] == fingerprint:
        return
    # Another judge keeps and drops other tasks of the same data, which the user cannot undo.
    if record.get("judge") == judge_version() or share_trained_on(checkpoint, tasks) <= 0.5:
        raise UserError(
            f"The training tasks have changed since {checkpoint} was saved. "
            "Restore them, or choose another output_dir."
        )
    logger.warning(
        "%s was saved by a larm with another judge, and its tasks are not quite today's. "
        "The run goes on with today's %d tasks.",
        checkpoint,
        len(tasks),
    )


def _warn_of_changed_code(checkpoint: Path, code: dict[str, str]) -> None:
    """Only a warning, because mending a function that stopped the run is such a change."""
    before = read_record(checkpoint).get("code", code)
    if changed := [name for name in before | code if before.get(name) != code.get(name)]:
        logger.warning(
            "Your code or teacher has changed since %s was saved: %s. The run goes on with the "
            "new one, so its metrics may not compare with the earlier steps'.",
            checkpoint,
            ", ".join(changed),
        )


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 24):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


@dataclass(frozen=True)
class Checkpoints:
    """Every rank calls these. The files are the same however the weights were divided."""

    context: RunContext
    job: TrainingJob

    def save(
        self,
        step: int,
        policy: PreTrainedModel,
        critic: nn.Module | None,
        optimizer: torch.optim.Optimizer,
        names: list[str],
        **facts: Any,
    ) -> None:
        """Writes a checkpoint. `names` are those of the optimiser's weights, in its order."""
        context, moments = self.context, {}
        for index, state in optimizer.state_dict()["state"].items():
            for kind, tensor in state.items():
                gathered = sharding.unsharded(tensor)
                if context.hardware.is_main:
                    moments[f"{names[index]}.{kind}"] = gathered.cpu()

        def write() -> None:
            with replacing_folder(context.folder.checkpoints / step_name(step)) as folder:
                save_model(policy, context.source, folder)
                if critic:
                    # cuDNN keeps an LSTM's weights in one buffer, which safetensors refuses.
                    weights = {name: w.detach().cpu().clone() for name, w in _trained(critic)}
                    save_file(weights, folder / _CRITIC)
                save_file(moments, folder / _OPTIMIZER)
                self.job.seal(folder, step=step, **facts)

        context.hardware.from_main(write)

    def save_final(self, policy: PreTrainedModel, step: int) -> None:
        """Writes the run's `final` model."""
        source, final = self.context.source, self.context.folder.final
        self.context.hardware.from_main(
            lambda: save_final(policy, source, self.job.provenance, final, step)
        )

    def restore_optimizer(
        self, optimizer: torch.optim.Optimizer, parameters: dict[str, nn.Parameter]
    ) -> int:
        """Returns the step that the run continues from, which is 0 for a new one."""
        if not (folder := self.job.checkpoint):
            return 0
        record, file = read_record(folder), folder / _OPTIMIZER
        places = {name: index for index, name in enumerate(parameters)}
        by_place = {str(index): name for name, index in places.items()}
        state: dict[int, dict[str, torch.Tensor]] = {}
        for key, tensor in load_file(file).items():  # A weight with no gradient yet has no state.
            name, _, kind = key.rpartition(".")
            if record["format_version"] == 1:  # It stored places, so only shapes can be checked.
                name = by_place.get(name, name)
            if name not in parameters:
                raise does_not_fit(file, f"the model trains no weight {name}")
            if kind != "step" and tensor.shape != parameters[name].shape:
                raise does_not_fit(file, f"{name} has another shape")
            divided = sharding.divided_like(parameters[name], tensor)
            state.setdefault(places[name], {})[kind] = divided.clone()
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
        return record["step"]


@torch.no_grad()
def restore_critic(critic: nn.Module, folder: Path) -> None:
    stored, parameters = load_file(folder / _CRITIC), dict(_trained(critic))
    for name in sorted(stored.keys() | parameters.keys()):
        if name not in stored or name not in parameters:
            raise does_not_fit(folder / _CRITIC, f"only one of the two has the weight {name}")
        if stored[name].shape != parameters[name].shape:
            raise does_not_fit(folder / _CRITIC, f"{name} has another shape")
        parameters[name].copy_(stored[name])


def does_not_fit(file: Path, difference: str) -> UserError:
    return UserError(
        f"{file} does not fit the model: {difference}. "
        "Continue with the versions of transformers and peft that saved it."
    )


def prune(run: RunFolder, keep: int, best_step: int | None) -> None:
    for step, folder in [*checkpoint_folders(run.path).items()][:-keep]:
        if step != best_step and not _holds_users_files(folder):
            shutil.rmtree(folder.rename(folder.with_name(f".old-{folder.name}")))


def _holds_users_files(checkpoint: Path) -> bool:
    try:
        sealed = read_record(checkpoint).get("checksums", {})
    except UserError:
        return False
    made = {*sealed, RECORD, SKETCHES, "additional_chat_templates"}
    return any(path.name not in made and path.name[0] != "." for path in checkpoint.iterdir())


def _trained(module: nn.Module) -> list[tuple[str, nn.Parameter]]:
    return [(name, each) for name, each in module.named_parameters() if each.requires_grad]
