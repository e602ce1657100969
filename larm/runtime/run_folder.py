"""A command's output folder: claimed by one process, continued if unfinished, never overwritten."""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, Self, get_args

import filelock
import yaml

from larm.common import text_files
from larm.common.config import Config, EvalConfig
from larm.common.config.section import MayChange, UnusedBy
from larm.common.config_loading import flatten, read_yaml, validate
from larm.common.errors import UserError
from larm.common.launch import SECONDS_TO_SAVE
from larm.common.logging import logger
from larm.common.text_files import read_versioned, write_versioned

JOURNALS, METRICS = ".journals", "metrics.jsonl"
EVAL, EVAL_BEFORE, EVAL_SFT, EVAL_AFTER = "eval", "eval-before", "eval-sft", "eval-after"
BENCHMARKS, OWN_REPLIES = "benchmarks", "replies"
VLLM_LOG, VLLM_WEIGHTS = "vllm-*.log", ".vllm-weights"

_LOCK, _STOPPING, _STATE = ".lock", ".stopping", "run.json"

Replies = Literal["rollouts", "validation", "validation-benchmarks"]


def step_name(step: int) -> str:
    return f"step-{step:06d}"


def is_run(path: str | Path) -> bool:
    """Whether a larm command has written to this folder."""
    return os.path.isfile(Path(path).expanduser() / _STATE)


def model_in(name: str) -> str:
    """A run's folder stands for its final model. Any other name is returned as it is."""
    return str(Path(name, "final")) if is_run(name) else name


def read_state(run: Path) -> dict[str, Any]:
    if not is_run(run):
        raise UserError(f"{run} holds no {_STATE}. Name the output_dir of a larm command.")
    state = read_versioned(run / _STATE)
    if not {"command", "finished_steps"} <= state.keys():
        raise UserError(f"{run / _STATE} is damaged.")
    return state


def vllm_log(folder: Path, server: int | str) -> Path:
    """Returns where the server with this rank or name logs."""
    return folder / VLLM_LOG.replace("*", str(server))


def is_running(run: Path) -> bool:
    """Whether a command holds this run's folder now."""
    try:
        with filelock.FileLock(run / _LOCK, timeout=0):
            return False
    except filelock.Timeout:
        return True
    except OSError:  # It cannot be written to, as someone else's.
        return False


def stored_config(run: Path) -> Config:
    return validate(Config, read_yaml(run / "config.yaml"))


def models_of_run(run: Path) -> dict[int, str]:
    """By step: the model that it began with, its checkpoints, and its final model."""
    state = read_state(run)
    if state["command"] not in ("sft", "rl"):
        raise UserError(
            f"{run} holds the output of `larm {state['command']}`, not a model. "
            "Name the output_dir of `larm sft` or `larm rl`."
        )
    folders = checkpoint_folders(run)
    if state["finished_steps"] is not None and (run / "final").is_dir():
        folders[state["finished_steps"]] = run / "final"
    if not folders:
        raise UserError(f"{run} holds no checkpoint yet.")
    began_with = (state.get("origin") or {}).get("model") or stored_config(run).model
    return {0: began_with} | {step: str(folders[step].resolve()) for step in sorted(folders)}


def reply_files(run: Path, kind: Replies) -> dict[int, Path]:
    """By step, in order."""
    return _by_step(run / kind, r"step-(\d+)\.jsonl")


def checkpoint_folders(run: Path) -> dict[int, Path]:
    """By step, in order. SFT's are named by TRL."""
    return _by_step(run / "checkpoints", r"(?:step|checkpoint)-(\d+)")


def _by_step(folder: Path, pattern: str) -> dict[int, Path]:
    try:
        paths = [*folder.iterdir()]  # `glob` would take a folder that it may not read for empty.
    except FileNotFoundError:
        return {}
    matches = ((re.fullmatch(pattern, path.name), path) for path in paths)
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


def _comparable(config: Config, command: str) -> dict[str, Any]:
    """A function's file may move. Whether its code has changed is checked apart from this."""
    rl, sampling = config.rl, config.sampling
    settings = dict(flatten(config.model_dump()))
    if command == "rl":
        settings["sampling.max_new_tokens"] = sampling.token_limit
    if command == "eval":  # Only the limit in force counts, whichever of the two settings gave it.
        limit = config.evaluation_sampling.token_limit
        settings["eval.max_new_tokens or sampling.max_new_tokens"] = limit
        del settings["eval.max_new_tokens"], settings["sampling.max_new_tokens"]
    return settings | {
        "rl.algorithm": os.path.basename(rl.algorithm),
        "rl.reward_funcs": [os.path.basename(each) for each in rl.reward_funcs],
    }


def _free_to_change(before: Config, now: Config, command: str) -> set[str]:
    """Returns the settings and sections in which a continued run may differ."""
    free = Config.marked(MayChange, command)
    unused = before.sections_unused_by(command) | now.sections_unused_by(command)
    read_to_evaluate = Config.marked(UnusedBy, command) - unused
    if "eval" in read_to_evaluate:  # Only these two bear on RL's scores of benchmarks.
        unread = EvalConfig.model_fields.keys() - {"limit", "max_new_tokens"}
        free |= {f"eval.{name}" for name in unread}
    in_eval = Config.marked(MayChange, "eval")
    free |= {key for key in in_eval if key.partition(".")[0] in read_to_evaluate}
    return free - read_to_evaluate


class RunFolder:
    """Entering it takes the lock. Nothing else is written until `start`."""

    def __init__(self, config: Config, command: str, grades_samples: bool = False) -> None:
        """With `grades_samples`, it is the evaluation that `larm grade --results` writes."""
        self._grades_samples = grades_samples
        self._setting = "--results" if grades_samples else "output_dir"
        self._made_folders: list[Path] = []
        self.path = Path(config.output_dir or f"runs/{command}").expanduser()
        self.checkpoints = self.path / "checkpoints"
        self.final = self.path / "final"
        self.config = config
        self.command = command
        self._state = self.path / _STATE
        self._metrics = self.path / METRICS
        self._lock = filelock.FileLock(self.path / _LOCK, timeout=0)
        self.finished_steps: int | None = None
        """The length of the run that has finished here, if one has."""
        self.origin: dict[str, str] | None = None
        """The `model` that the run began with, and a fingerprint of its `weights`."""

    def __enter__(self) -> Self:
        self.claim()
        return self

    def __exit__(self, *error: object) -> None:
        self.release()

    def claim(self) -> None:
        try:
            self._check_is_ours()
            self._made_folders = [
                path for path in (self.path, *self.path.parents) if not path.exists()
            ]
            self.path.mkdir(parents=True, exist_ok=True)
            self._take_lock()
        except filelock.Timeout:
            raise UserError(
                f"Another larm process is using {self.path}. "
                f"Wait for it, or change {self._setting}."
            ) from None
        except OSError as error:
            raise UserError(
                f"{self._setting}: cannot write to {self.path}: {error.strerror}."
            ) from None
        try:
            self._check_can_continue()
        except UserError:
            self.release()
            raise

    def release(self) -> None:
        if self._lock.is_locked:
            (self.path / _STOPPING).unlink(missing_ok=True)
            self._lock.release()
            if not self._contents():  # The run was refused before it began.
                (self.path / _LOCK).unlink(missing_ok=True)
                for folder in self._made_folders:
                    with contextlib.suppress(OSError):  # It may hold a server's log.
                        folder.rmdir()

    def note_stopping(self) -> None:
        """The next command then waits for this one to save, and is not refused."""
        if self._lock.is_locked:
            with contextlib.suppress(OSError):
                (self.path / _STOPPING).touch()

    def start(self) -> None:
        self._write_state(finished_steps=None)
        shutil.rmtree(self.path / VLLM_WEIGHTS, ignore_errors=True)  # A kill may have left it.
        with text_files.replacing(self.path / "config.yaml") as partial:
            partial.write_text(yaml.safe_dump(self.config.model_dump(), sort_keys=False))

    def finish(self, steps: int = 0) -> None:
        self._write_state(finished_steps=steps)

    def record(self, metrics: dict[str, Any]) -> None:
        with self._metrics.open("a") as file:
            file.write(json.dumps(metrics) + "\n")

    def record_replies(self, kind: Replies, step: int, lines: Iterable[dict[str, Any]]) -> None:
        (self.path / kind).mkdir(exist_ok=True)
        text_files.write_json_lines(self.path / kind / f"{step_name(step)}.jsonl", lines)

    def rewind(self, step: int) -> None:
        """Forget the steps after `step`, which are about to be run again."""
        kept = []
        for line in text_files.whole_json_lines(self._metrics):
            with contextlib.suppress(TypeError, KeyError):  # Not one of ours.
                kept += [line] if line["step"] <= step else []
        text_files.write_json_lines(self._metrics, kept)
        for kind in get_args(Replies):
            for number, path in reply_files(self.path, kind).items():
                if number > step:
                    path.unlink()

    def _take_lock(self) -> None:
        try:
            self._lock.acquire()
        except filelock.Timeout:
            if not (self.path / _STOPPING).exists():
                raise
            logger.info("Waiting for the stopped run in %s to finish saving.", self.path)
            self._lock.acquire(timeout=SECONDS_TO_SAVE)
        (self.path / _STOPPING).unlink(missing_ok=True)

    def _contents(self) -> list[Path]:
        leftovers = (_LOCK, _STOPPING, ".run.json*.partial", VLLM_LOG)
        return [each for each in self.path.iterdir() if not any(map(each.match, leftovers))]

    def _check_is_ours(self) -> None:
        if self.path.exists() and self._contents() and not self._state.exists():
            raise UserError(
                f"{self.path} already holds other files. Choose another {self._setting}."
            )

    def _check_can_continue(self) -> None:
        if not self._state.exists():
            return
        state = read_state(self.path)
        self.finished_steps = state["finished_steps"]
        finished = self.finished_steps is not None
        # The evaluation of a run goes on as the run does. Graded samples are no part of one.
        is_final = self.command == "data" or (
            self.command == "eval" and (self._grades_samples or not is_run(self.config.model))
        )
        is_other_kind = state["command"] != self.command or (
            self._holds_graded_samples(state) != self._grades_samples
        )
        if is_other_kind or (finished and is_final):
            raise UserError(
                f"{self.path} already holds the output of `larm {state['command']}`. "
                f"Choose another {self._setting}."
            )
        signs = ("checkpoints/[!.]*", f"*/{_STATE}", "*/results.json", f"{JOURNALS}/*")
        has_progress = finished or any(any(self.path.glob(sign)) for sign in signs)
        self.origin = state.get("origin") if has_progress else None
        if has_progress and (changes := self._changed_settings()):
            raise UserError(
                f"{self.path} already holds a run with other settings: {'; '.join(changes)}.\n"
                f"Restore them to continue it, or choose another {self._setting}."
            )

    def _holds_graded_samples(self, state: dict[str, Any]) -> bool:
        results = self.path / "results.json"
        if "grades_samples" in state or not results.exists():
            return bool(state.get("grades_samples"))
        return read_versioned(results).get("split") == "given"  # Before format version 3.

    def _changed_settings(self) -> list[str]:
        stored = stored_config(self.path)
        before, now = (_comparable(each, self.command) for each in (stored, self.config))
        ignored = _free_to_change(stored, self.config, self.command)
        model = Path(self.config.model).expanduser()
        if is_run(model) and self.path.resolve().is_relative_to(model.resolve()):
            ignored.add("model")  # It lies in the run that it scores, whatever that is called now.
        return [
            f"{key} was {before.get(key)}, not {now.get(key)}"
            for key in sorted(before.keys() | now.keys())
            if before.get(key) != now.get(key) and not {key, key.partition(".")[0]} & ignored
        ]

    def _write_state(self, finished_steps: int | None) -> None:
        state = {"command": self.command, "finished_steps": finished_steps, "origin": self.origin}
        write_versioned(self._state, state | {"grades_samples": self._grades_samples})
