"""Brings every way of writing tests to one of the two that the sandbox runs.

Those are a pytest file, and the literal `{'stdin': [...], 'stdout': [...]}` for a program.
"""

import ast
import json
import re
from typing import Any

from larm.data import python_source

_HAS_PYTEST_TESTS = re.compile(r"(?m)^\s*(async )?def test\w*\(|^class \w+\(.*TestCase\)")
_SET_UP = (ast.Import, ast.ImportFrom, ast.Assign, ast.AnnAssign, python_source.Definition)
_CASES_PER_TIME_LIMIT = 20
_MAX_TIME_SCALE = 10

_CALL_TESTS = """\
import math
from math import inf, nan

import solution

CASES = {cases}


def plain(value):
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    if isinstance(value, dict):
        return {{str(key): plain(item) for key, item in value.items()}}
    return value


def same(actual, expected):
    if isinstance(expected, list) and isinstance(actual, list):
        return len(actual) == len(expected) and all(map(same, actual, expected))
    if isinstance(expected, float) and isinstance(actual, (int, float)):
        return math.isclose(actual, expected, rel_tol=1e-6, abs_tol=1e-6)
    return actual == expected


def check(arguments, accepted):
    owner = solution.Solution() if hasattr(solution, "Solution") else solution
    actual = plain(getattr(owner, {name!r})(*arguments))
    expected = accepted[0]
    assert any(same(actual, plain(each)) for each in accepted), f"expected {{expected!r}}"
"""


def from_script(source: str) -> str:
    """A pytest file as it is. Bare asserts become a test each, and any other script one test."""
    nodes = [] if _HAS_PYTEST_TESTS.search(source) else python_source.statements(source)
    first = next((i for i, node in enumerate(nodes) if not isinstance(node, _SET_UP)), None)
    if first is None or not re.search(r"\bassert|\braise\b", source):
        return source
    checks = nodes[first:]
    stars = [n for n in checks if isinstance(n, ast.ImportFrom) and n.names[0].name == "*"]
    lines = source.encode().splitlines(keepends=True)
    start = checks[0]
    set_up = (
        b"".join(lines[: start.lineno - 1]) + lines[start.lineno - 1][: start.col_offset]
    ).decode()
    bodies: list[list[ast.stmt]] = [[node] for node in checks]
    if not all(isinstance(node, ast.Assert) for node in checks):
        bodies = [[*_as_globals(checks), *(node for node in checks if node not in stars)]]
    tests = [_test_function(number, body) for number, body in enumerate(bodies, start=1)]
    return "\n\n".join([set_up.rstrip("; \n"), *map(ast.unparse, stars), *tests]).lstrip("\n")


def from_program_cases(inputs: list[Any], outputs: list[Any]) -> str:
    return repr({"stdin": [*map(_as_text, inputs)], "stdout": [*map(_as_text, outputs)]})


def from_calls(name: str, arguments: list[Any], accepted: list[list[Any]]) -> str:
    """Tests that call `name`, or `Solution().name`, and compare with JSON values."""
    cases = [
        [list(each) if isinstance(each, list | tuple) else [each], answers]
        for each, answers in zip(arguments, accepted, strict=True)
    ]
    tests = [f"def test_{n + 1}():\n    check(*CASES[{n}])\n" for n in range(len(cases))]
    return "\n\n".join([_CALL_TESTS.format(cases=repr(cases), name=name), *tests])


def program_cases(test: str) -> list[tuple[str, str]]:
    """Inputs and outputs, if `test` is a program's; otherwise none."""
    literal = as_literal(test) if test.lstrip().startswith("{") else None
    match literal:
        case {"stdin": list(inputs), "stdout": list(outputs)} if len(inputs) == len(outputs):
            return list(zip(map(_as_text, inputs), map(_as_text, outputs), strict=True))
    return []


def time_scale(cases: int) -> float:
    return min(max(1.0, cases / _CASES_PER_TIME_LIMIT), _MAX_TIME_SCALE)


def script_time_scale(script: str) -> float:
    """EvalPlus packs up to a thousand cases into one list, some of them heavy."""
    return _MAX_TIME_SCALE if "in enumerate(" in script and "inputs = [" in script else 1.0


def as_lines(value: Any) -> list[str]:
    """A list of statements, which a CSV file holds as text."""
    if isinstance(value, str):
        listed = as_literal(value) if value.lstrip().startswith("[") else None
        value = listed if isinstance(listed, list) else [value]
    return [str(line).replace("\r\n", "\n") for line in value] if isinstance(value, list) else []


def as_literal(text: str) -> Any:
    """The value of JSON text or of a Python literal; None if it is neither."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        pass
    match python_source.statements(text.strip()):
        case [ast.Expr(value)]:
            try:
                return ast.literal_eval(value)
            except (ValueError, TypeError, RecursionError):
                pass
    return None


def _as_text(lines: Any) -> str:
    return "\n".join(map(_as_text, lines)) if isinstance(lines, list) else str(lines)


def _as_globals(nodes: list[ast.stmt]) -> list[ast.stmt]:
    """Inside a function, what the script assigns would otherwise turn into locals."""
    names = [each for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name)]
    assigned = sorted({name.id for name in names if isinstance(name.ctx, ast.Store)})
    return [ast.Global(assigned)] if assigned else []


def _test_function(number: int, body: list[ast.stmt]) -> str:
    function: Any = python_source.statements(f"def test_{number}(): pass")[0]
    function.body = body
    return ast.unparse(function) + "\n"
