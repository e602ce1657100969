"""The marks that models put around their reasoning, and where a stretch of reasoning ends."""

import re
from collections.abc import Iterator

_TAGS = r"(?i:think|thinking|thought|reasoning|analysis|scratchpad|reflection|seed:think)"
_FINAL_CHANNEL = "<|channel|>final<|message|>"
_CLOSING_MARKS = {
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|channel>thought": "<channel|>",  # Gemma 4.
    "<|channel|>analysis": _FINAL_CHANNEL,  # Harmony.
}
# The last alternatives are what is left of harmony's marks where a server drops special tokens.
OPENING = "|".join([f"<{_TAGS}>", *map(re.escape, _CLOSING_MARKS), r"\Aanalysis(?=[A-Z])"])
CLOSING = "|".join([f"</{_TAGS}>", *map(re.escape, _CLOSING_MARKS.values()), "assistantfinal"])

_MARK = re.compile(f"(?P<opening>{OPENING})|{CLOSING}")
_QUOTES = frozenset("`'\"")


def closing_mark(opening: str) -> str:
    return _CLOSING_MARKS.get(opening) or f"</{opening[1:]}"


def end_of_reasoning(text: str, opening: re.Match[str]) -> int | None:
    """Returns where the text goes on after the reasoning that `opening` begins, if it does."""
    own, nested = closing_mark(opening[0]).lower(), set()
    for mark in _marks(text, opening.end()):
        if mark["opening"]:
            nested.add(closing_mark(mark[0]).lower())
        elif mark[0].lower() == own or mark[0].lower() not in nested:
            return mark.end()
    return None


def unclosed_mark(text: str) -> re.Match[str] | None:
    """Returns the mark that opened the reasoning in which `text` ends, if it ends in one."""
    position = 0
    while mark := next(_marks(text, position), None):
        end = end_of_reasoning(text, mark) if mark["opening"] else mark.end()
        if end is None:
            return mark
        position = end
    return None


def unopened_mark(reply: str) -> re.Match[str] | None:
    """Returns the closing mark of a reply whose reasoning was opened by the chat template."""
    first = next(_marks(reply), None)
    return first if first and not first["opening"] else None


def unopened_mark_in_prose(reply: str) -> re.Match[str] | None:
    """Within a block of code, such a mark is the code's own text."""
    mark = unopened_mark(reply)
    return mark if mark and reply.count("```", 0, mark.start()) % 2 == 0 else None


def with_opening_mark(reply: str) -> str:
    """Restores the `<think>`, or the like, that the template of the reply's writer had given."""
    mark = unopened_mark_in_prose(reply)
    return f"<{mark[0][2:]}{reply}" if mark and mark[0].startswith("</") else reply


def is_quoted(text: str, mark: re.Match[str]) -> bool:
    before, after = text[mark.start() - 1 : mark.start()], text[mark.end() : mark.end() + 1]
    return before in _QUOTES and after in _QUOTES and not text.startswith("```", mark.end())


def _marks(text: str, start: int = 0) -> Iterator[re.Match[str]]:
    return (mark for mark in _MARK.finditer(text, start) if not is_quoted(text, mark))
