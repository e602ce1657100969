"""`sft.replies`: a model's own passing replies, as the targets of SFT."""

import ast
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from larm.common import prompts, python_source
from larm.common.config import SftConfig
from larm.common.errors import UserError
from larm.common.logging import Progress, logger
from larm.common.records import Message, Task
from larm.common.seeds import content_id
from larm.data.envs.base_env import BaseEnv
from larm.data.preparation import Prepared
from larm.data.stripping import strip_remarks
from larm.data.task_table import TaskTable
from larm.evaluation.results import GREEDY_SAMPLES, SAMPLES
from larm.evaluation.scores import Line, is_agents, prompt_of, read_replies
from larm.judge.analysis.suite_text import repository_tests
from larm.judge.extraction.final_answer import extract_code
from larm.judge.suite_jobs import program_for
from larm.runtime.run_folder import reply_files
from larm.training.sft.episodes import TaughtEpisode, teaching

_TASKS_AT_ONCE = 256


def reply_sources(names: Sequence[str]) -> list[Path]:
    """The files of replies in these RL runs and evaluations. A file may be named itself."""
    files = []
    for name in names:
        path = Path(name).expanduser()
        found = [path] if path.is_file() else _files_in(path) if path.is_dir() else []
        if not found:
            raise UserError(
                f"sft.replies: there are no replies in {name}. Name the output_dir of `larm rl`, "
                "or of `larm eval eval.split=train`."
            )
        files += found
    return files


def with_rejection_samples(prepared: Prepared, sft: SftConfig, env: BaseEnv) -> TaskTable:
    """The training tasks that have a passing reply, each once for every reply that is chosen."""
    train, replies = prepared.require("train"), _passing_replies(prepared, sft.replies)
    # Where tests and solution share a process, a reply may have passed by tampering.
    columns = zip(*map(train.column, ("task_id", "defect", "single_process")), strict=True)
    places = [n for n, (id_, *unfit) in enumerate(columns) if id_ in replies and not any(unfit)]
    rows: list[tuple[int, Line]] = []
    with Progress("Grading replies", len(places)) as progress:
        for start in range(0, len(places), _TASKS_AT_ONCE):
            batch = places[start : start + _TASKS_AT_ONCE]
            tasks = [*train.take(batch)]
            candidates = [_distinct(t, replies[t.task_id], prepared.stripped) for t in tasks]
            passing = _passing(tasks, candidates, sft.replies_per_task, env)
            for place, lines in zip(batch, passing, strict=True):
                rows += [(place, line) for line in lines]
                progress.advance()
    if not rows:
        raise UserError("sft.replies: no whole reply passes its training task's tests.")
    solved = len({place for place, _ in rows})
    logger.info("Teaching %d replies, to %d of the %d tasks.", len(rows), solved, len(train))
    chosen = train.take([place for place, _ in rows])
    pairs = zip(chosen, rows, strict=True)
    return chosen.rewritten(_teaching(task, line) for task, (_, line) in pairs)


def _teaching(task: Task, line: Line) -> Task:
    if not is_agents(line):
        return replace(task, completion=line["completion"])
    messages = [*prompt_of(line)]
    for turn in line["turns"]:
        messages += [Message("assistant", turn["completion"]), Message("user", turn["feedback"])]
    return teaching(task, TaughtEpisode(messages[:-1], line["malformed_turns"]))


def _files_in(folder: Path) -> list[Path]:
    evaluated = [folder / name for name in (SAMPLES, GREEDY_SAMPLES) if (folder / name).exists()]
    return [*reply_files(folder, "rollouts").values(), *evaluated]


def _passing_replies(prepared: Prepared, sources: Sequence[str]) -> dict[str, list[Line]]:
    """By task id, as their files say."""
    known = {*prepared.splits["train"].column("task_id"), *(id_ for id_, _ in prepared.dropped)}
    replies = defaultdict(list)
    for file in reply_sources(sources):
        for line in read_replies(file):
            if line["task_id"] not in known:
                raise UserError(
                    f"sft.replies: {file} has a reply to {line['task_id']}, which is not a task of "
                    "the train split. Learning replies to valid or test tasks would inflate their "
                    "scores. Evaluate with eval.split=train, and with the same data settings."
                )
            if is_worth_teaching(line):
                replies[line["task_id"]].append(_essentials(line))
    return replies


def is_worth_teaching(line: Line) -> bool:
    """A later attempt answers feedback that SFT would not show. An agent's turns are all shown."""
    is_whole = line["submitted"] if is_agents(line) else len(line.get("turns", ())) <= 1
    return line["passed"] and line["stop_reason"] != "length" and is_whole


def _essentials(line: Line) -> Line:
    """A long run has too many lines to keep all of each."""
    return line if is_agents(line) else {"completion": line["completion"]}


def _distinct(task: Task, lines: list[Line], stripped: bool) -> list[Line]:
    """The shortest reply with each program, the commonest program first."""
    by_program = defaultdict(list)
    for line in lines:
        reply = line["completion"]
        tree = python_source.parse(strip_remarks(program_for(task, reply) or ""))
        is_stripped = stripped and not is_agents(line)
        chosen = {"completion": _only_code(task, reply)} if is_stripped else line
        by_program[content_id(ast.dump(tree) if tree else reply)].append(chosen)
    ranked = sorted(by_program, key=lambda program: (-len(by_program[program]), program))
    return [min(by_program[program], key=_by_length) for program in ranked]


def _by_length(line: Line) -> tuple[int, str]:
    text = "".join(turn["completion"] for turn in line.get("turns", [line]))
    return len(text), text


def _only_code(task: Task, reply: str) -> str:
    if suite := repository_tests(task):
        code = program_for(task, reply) or ""
        return (
            prompts.fenced(strip_remarks(code)) if suite.function else prompts.fenced(code, "diff")
        )
    return prompts.fenced(strip_remarks(extract_code(reply, set(task.entry_points)) or ""))


def _passing(
    tasks: list[Task], candidates: list[list[Line]], most: int, env: BaseEnv
) -> list[list[Line]]:
    """Each task's first to pass. They are graded again, because the tests may have changed."""
    kept: list[list[Line]] = [[] for _ in tasks]
    while graded := [
        (index, line, env.submit(task, line["completion"]))
        for index, task in enumerate(tasks)
        for line in candidates[index][: most - len(kept[index])]
    ]:
        for index, line, verdict in graded:
            candidates[index].remove(line)
            if verdict.result().passed:
                kept[index].append(line)
    return kept
