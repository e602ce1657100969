import gc
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from larm.common.records import Status
from larm.data import python_source
from larm.data.envs.extraction import code_block_has_closed, complete_program, extract_code
from larm.data.prompts import fenced

ADD = "def add(a, b):\n    return a + b\n"
WRONG = "def add(a, b):\n    return 0\n"
TEST = "def test_it(): assert add(2, 3) == 5"
GIVEN = 'def one():\n    return 1\n\n\ndef add(a, b):\n    """Add."""\n'

REPLIES = {
    "bare": ADD,
    "tagged": f"Here:\n```python\n{ADD}```\nDone.",
    "untagged": f"```\n{ADD}```",
    "unclosed": f"```python\n{ADD}",
    "tildes": f"~~~py\n{ADD}~~~",
    "crlf": f"```Python\n{ADD}```\n".replace("\n", "\r\n"),
    "in a list": "1. Code:\n   ```python\n   def add(a, b):\n       return a + b\n   ```",
    "after thinking": f"<think>\n```python\n{WRONG}```\n</think>\n```python\n{ADD}```",
    "bare after thinking": f"<think>Hm.</think>\n{ADD}",
    "before text": f"```python\n{ADD}```\nIt prints:\n```text\n5\n```",
    "before untagged output": f"```python\n{ADD}```\nIt prints:\n```\n5\n```",
    "before an example": f"```python\n{ADD}```\nUse:\n```python\nprint(add(1, 2))\n```",
    "before tests": f"```python\n{ADD}```\n```python\ndef test_add(): assert add(1, 1) == 3\n```",
    "after a shell command": f"```bash\npip install x\n```\n```python\n{ADD}```",
    "corrected": f"```python\n{WRONG}```\nNo, rather:\n```python\n{ADD}```",
    "in two blocks": "```python\nimport operator\n```\n```python\nadd = lambda a, b: "
    "operator.add(a, b)\n```",
    "with a fence in a string": f'```python\nNOTE = """\n```\n"""\n{ADD}```',
}


@pytest.mark.parametrize("reply", REPLIES.values(), ids=REPLIES)
def test_a_correct_function_passes_however_it_is_presented(grade, reply):
    assert grade(reply, TEST).passed


def test_everything_around_the_function_survives(grade):
    code = (
        "import math, os\nfrom operator import add as plus, mul\nONE = 1\n\n"
        "class Box:\n    size = ONE\n\ndef helper(a): return mul(a, Box.size)\n\n"
        "def add(a, b): return plus(helper(a), math.floor(b))\n\nprint(add(1, 2))\n"
    )
    assert extract_code(f"Sure.\n```python\n{code}```\nBye.") == code
    assert grade(fenced(code), TEST).passed


@pytest.mark.parametrize("reply", ["", "Sorry", "I cannot.", f"<think>\n```python\n{ADD}```"])
def test_a_reply_without_code(grade, reply):
    assert grade(reply, TEST).status is Status.NO_CODE


@pytest.mark.parametrize(
    "reply",
    [
        "    return a + b * one()\n",
        "    return a + b\n\n\ndef cut_off(a,",
        "```python\n    return a + b\n```",
        f"Here:\n```python\n{ADD}```",
        f"```python\nfrom __future__ import annotations\n{ADD}```",
    ],
)
def test_given_code_can_be_continued_or_replaced(grade, reply):
    assert grade(reply, TEST, preamble=GIVEN).passed


PIECES = st.sampled_from(["```", "````", "python", "\n", " ", '"""', "<think>", "</think>", ADD])


@given(st.lists(PIECES | st.text(max_size=3)).map("".join))
def test_any_text_is_read_without_error_and_no_code_is_invented(reply):
    code_block_has_closed(reply)
    complete_program(GIVEN, reply, {"add"})
    assert all(line.strip() in reply for line in (extract_code(reply) or "").split("\n"))


@given(st.text("`~ \nab#<>", max_size=30))
def test_the_sft_target_gives_back_its_code(text):
    code = f'def f():\n    return """{text}"""\n'
    assert extract_code(fenced(code), {"f"}) == code


def test_threads_can_parse_at_once():
    def parse(depth):
        return parse(depth - 1) if depth else python_source.parse("f([x for x in y])\n" * 40)

    gc.callbacks.append(lambda *_: time.sleep(0))  # Lets another thread in, midway.
    try:
        with ThreadPoolExecutor(4) as threads:
            assert all(threads.map(parse, [0, 3, 1, 5] * 25))
    finally:
        gc.callbacks.pop()
