"""What an agent is told, and how its turns are read. The protocol is mini-swe-agent's."""

import inspect
import re
import textwrap
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from larm.data.envs.base_env import Tool
from larm.judge.extraction import reasoning
from larm.sandbox.workspace.handle import Ran

SUBMIT = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"

_BASH = ("bash", "mswea_bash_command")  # Its later versions write the second.
_HERE_DOCUMENT = re.compile(r"<<-?\s*['\"]?([A-Za-z_]\w*)")
_CHARS_AT_EACH_END = 5000
_RULES = f"""\
You have a shell, in the folder of {{files}}. In each turn, say what you will do, and then give \
exactly one command in a block like this:

```bash
ls
```

You are then shown its output. Each command runs in a new shell, for up to {{seconds:g}} seconds, \
with no network. Changes to tests and to their settings do not count. When you are done, run:

```bash
echo {SUBMIT}
```"""


class Action(NamedTuple):
    """One fenced block of a turn."""

    tool: str
    text: str


def prompt(question: str, files: str, seconds: float, tools: Mapping[str, Tool]) -> str:
    """`files` says what the working folder holds."""
    offers = (
        f"In place of bash, a block may be marked `{name}`. {inspect.getdoc(tool) or ''}".strip()
        for name, tool in tools.items()
    )
    return "\n\n".join([question, _RULES.format(files=files, seconds=seconds), *offers])


def actions_in(reply: str, tools: Iterable[str] = ()) -> list[Action]:
    """A well-formed turn has exactly one. Those in the model's reasoning do not count."""
    names = "|".join(map(re.escape, (*_BASH, *tools)))
    opening, lines = re.compile(rf"(`{{3,}})({names})\s*$"), _after_reasoning(reply).split("\n")
    actions, place = [], 0
    while place < len(lines):
        found = opening.search(lines[place])
        if found and (end := _closing_line(lines, place + 1, found[1])):
            text = "\n".join(lines[place + 1 : end])
            is_indented = lines[place][: found.start()].isspace()
            text = textwrap.dedent(text) if is_indented else text
            actions.append(Action("bash" if found[2] in _BASH else found[2], text.strip()))
            place = end
        place += 1
    return actions


def submits(ran: Ran) -> bool:
    return ran.output.lstrip().partition("\n")[0].strip() == SUBMIT


def complaint(actions: list[Action]) -> str:
    return (
        f"Your turn had {len(actions)} commands, so nothing was run. Give exactly one, in a block "
        f"that opens with ```bash and closes with ```. To finish, run `echo {SUBMIT}`."
    )


def observation(ran: Ran) -> str:
    output, left_out = ran.output, len(ran.output) - 2 * _CHARS_AT_EACH_END
    parts = [f"<returncode>{-1 if ran.exit_status is None else ran.exit_status}</returncode>"]
    warnings = [f"The command was stopped: it {ran.stopped_for}."] if ran.stopped_for else []
    if left_out > 0:
        warnings.append("The output is long, so only its ends are shown. Ask for a smaller part.")
    if warnings:
        parts.append("\n".join(["<warning>", *warnings, "</warning>"]))
    if left_out <= 0:
        return "\n".join([*parts, f"<output>\n{output}</output>"])
    parts.append(f"<output_head>\n{output[:_CHARS_AT_EACH_END]}\n</output_head>")
    parts.append(f"<elided_chars>\n{left_out} characters elided\n</elided_chars>")
    return "\n".join([*parts, f"<output_tail>\n{output[-_CHARS_AT_EACH_END:]}\n</output_tail>"])


def _after_reasoning(reply: str) -> str:
    """A mark inside a command is the command's own text."""
    if opening := re.match(reasoning.OPENING, reply := reply.lstrip()):
        return reply[reasoning.end_of_reasoning(reply, opening) or len(reply) :]
    closing = reasoning.unopened_mark_in_prose(reply)
    return reply[closing.end() :] if closing else reply


def _closing_line(lines: list[str], place: int, fence: str) -> int | None:
    """A fence inside a here-document is a part of the command."""
    while place < len(lines):
        if lines[place].lstrip().startswith(fence):
            return place
        if marker := _HERE_DOCUMENT.search(lines[place]):
            ends = (n for n in range(place + 1, len(lines)) if lines[n].strip() == marker[1])
            place = next(ends, place)
        place += 1
    return None
