"""`data.target=stripped`."""

import ast

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.common import KODCODE, all_tasks
from larm.commands.data import build_data
from larm.data.builders.detection import builder_for
from larm.data.preparation import prepare
from larm.data.stripping import strip_remarks
from tests.support import configured, write_lines


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        (
            'def f(x):\n    """Adds.\n\n    More.\n    """\n\n    # Why\n    return x + 1  # So',
            "def f(x):\n    return x + 1",
        ),
        ('"""A module."""\n\nimport os\n\n\nx = "# kept"', 'import os\n\n\nx = "# kept"'),
        ('x = """\n# kept\n\n"""', 'x = """\n# kept\n\n"""'),
        ("class E(Exception):\n\t'Only this.'\n\t'And this.'", "class E(Exception):\n\tpass"),
        ('def é(): "ü"; return "ß"  # ç', 'def é(): pass; return "ß"'),
        ("x = [\r\n    1,  # one\r\n    # none\r\n    2]\r\n", "x = [\n    1,\n    2]"),
        ('if x:\n    y = 1\nelse:\n    "No."', "if x:\n    y = 1\nelse:\n    pass"),
        ('def f():\n    f"{g()}"', 'def f():\n    f"{g()}"'),
        ("x = 1 \\\n# Ends it.\n-2", "x = 1 \\\n# Ends it.\n-2"),
        ("def broken(:  # stays", "def broken(:  # stays"),
    ],
)
def test_only_remarks_go(code, expected):
    assert strip_remarks(code) == expected


def behaviour(code):
    """The tree without the statements that do nothing."""
    tree = ast.parse(code)
    for node in ast.walk(tree):
        for name in ("body", "orelse", "finalbody"):
            if isinstance(body := getattr(node, name, None), list):
                body[:] = [
                    each
                    for each in body
                    if not isinstance(each, ast.Pass)
                    and not (isinstance(each, ast.Expr) and isinstance(each.value, ast.Constant))
                ]
    return ast.dump(tree)


LINES = ["'REMARK'", '"""REMARK\n"""', "x = '#é'  # REMARK", "y = '''a\n\n#'''; 'REMARK'", "z = 1"]
LINES += ["('REMARK'\n 'REMARK')", "# REMARK\n    z = 2", "if z: 'REMARK'", "z = 1 + \\\n 2\n"]


@given(st.lists(st.lists(st.sampled_from(LINES), min_size=1, max_size=4), min_size=1, max_size=3))
def test_every_remark_goes_and_the_code_stays(bodies):
    code = "\n".join("def f():" + "".join(f"\n    {line}" for line in each) for each in bodies)
    stripped = strip_remarks(code)
    assert "REMARK" not in stripped and behaviour(stripped) == behaviour(code)


def test_real_references_keep_their_code(real_data):
    codes = [task.solution for task in all_tasks(KODCODE, "kodcode")]
    stripped = [*map(strip_remarks, codes)]
    assert [*map(behaviour, stripped)] == [*map(behaviour, codes)]
    assert sum(map(len, stripped)) < 0.65 * sum(map(len, codes))


@pytest.mark.parametrize("built", ["no", "whole", "stripped"])
def test_a_target_that_fails_when_stripped_stays_whole(tmp_path, sandbox, built):
    solutions = {
        "add": 'def add(a):\n    """Adds one."""\n    return a + 1  # So.',
        "name": 'def name(a):\n    """seven"""\n    return len(name.__doc__ or "") + a',
    }
    rows = [
        {"id": key, "prompt": f"Write {key}.", "solution": code, "test": f"assert {key}(1) == {n}"}
        for (key, code), n in zip(solutions.items(), (2, 6), strict=True)
    ]
    words = [f"data.source={write_lines(tmp_path / 'tasks.jsonl', rows)}"]
    words += ["data.train_ratio=1", "data.valid_ratio=0", "data.test_ratio=0"]
    if built != "no":
        target = "stripped" if built == "stripped" else "solution"
        build_data(configured(*words, f"data.target={target}", output_dir=tmp_path / "built"))
        words = [f"data.source={tmp_path / 'built'}"]
    if built != "stripped":
        words.append("data.target=stripped")
    tasks = prepare(builder_for(configured(*words).data), "sft", sandbox).splits["train"]
    assert {task.task_id: task.solution for task in tasks} == solutions
    assert {task.task_id: task.completion for task in tasks} == {
        "add": "```python\ndef add(a):\n    return a + 1\n```",
        "name": f"```python\n{solutions['name']}\n```",
    }
