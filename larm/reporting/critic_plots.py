"""The critic's estimates along a reply, against the reward that the sandbox then gave."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from larm.evaluation.scores import Line
from larm.reporting import charts

_BINS = 10
_REPLAY_COLUMNS, _REPLAY_ROWS, _REPLAY_POINTS = 60, 60, 8
_CHARACTER_WIDTH, _LINE_HEIGHT = 0.602, 1.5  # Of DejaVu Sans Mono, in ems.


def critic_figures(lines: Sequence[Line], gamma: float) -> dict[str, Figure]:
    """For the trackers, from a validation's lines. There are none without a critic."""
    groups = watched_groups(lines)
    figures = {
        f"critic/task-{number}": along_the_reply(group, gamma)
        for number, group in enumerate(groups.values(), 1)
    }
    if groups:
        figures["critic/calibration"] = calibration(groups, gamma)
        figures["critic/replay"] = _replay(contrasting_replies(groups))
    return figures


def watched_groups(lines: Sequence[Line]) -> dict[str, list[Line]]:
    groups = defaultdict(list)
    for line in lines:
        if line.get("values") and line["reward"] is not None:
            groups[line["task_id"]].append(line)
    return groups


def contrasting_replies(groups: dict[str, list[Line]]) -> list[Line]:
    """A passing and a failing reply, to the same task where one has both."""
    everything = [line for group in groups.values() for line in group]
    pairs = [{line["passed"]: line for line in group} for group in [*groups.values(), everything]]
    pair = max(pairs, key=len)
    return [pair[passed] for passed in (True, False) if passed in pair]


def returns(line: Line, gamma: float) -> np.ndarray:
    return line["reward"] * gamma ** np.arange(len(line["values"]))[::-1]


def along_the_reply(group: Sequence[Line], gamma: float) -> Figure:
    """Each token's means are over the replies that have not ended yet."""
    figure, (value, ends, entropy) = charts.new_figure(1.8, 0.7, 0.9)
    _band(value, [line["values"] for line in group], charts.BLUE, "predicted, ±1 sd")
    real = _padded([returns(line, gamma) for line in group]).mean(axis=0)
    value.plot(np.arange(len(real)) + 1, real, "--", color=charts.INK, label="real return")
    value.set_ylabel("value")
    value.update_datalim([(1, 0), (1, 1)])
    value.autoscale_view()
    charts.add_legend(value)
    for passed, colour, marker in ((True, charts.GREEN, "o"), (False, charts.RED, "x")):
        lengths = [len(line["values"]) for line in group if line["passed"] == passed]
        ends.scatter(lengths, [passed] * len(lengths), 22, colour, marker=marker, alpha=0.8)
    ends.set(ylabel="ends", ylim=(-0.6, 1.6), yticks=[0, 1], yticklabels=["fail", "pass"])
    _band(entropy, [line["entropy"] for line in group], charts.ORANGE)
    entropy.set(xlabel="token of the reply", ylabel="entropy", ylim=(0, None))
    return figure


def calibration(groups: dict[str, list[Line]], gamma: float) -> Figure:
    lines = [line for group in groups.values() for line in group]
    predicted = np.concatenate([line["values"] for line in lines])
    real = np.concatenate([returns(line, gamma) for line in lines])
    bins = np.array_split(np.argsort(predicted, kind="stable"), min(_BINS, len(predicted)))
    if not np.ptp(predicted):  # An untrained critic: any division would be arbitrary.
        bins = [np.arange(len(predicted))]
    figure, (panel,) = charts.new_figure(3.4)
    panel.plot([0, 1], [0, 1], "--", color=charts.INK, alpha=0.5, label="perfect")
    means = [(predicted[each].mean(), real[each].mean()) for each in bins]
    panel.plot(*np.transpose(means), "o-", color=charts.BLUE, label="tokens, in tenths by value")
    panel.set(xlabel="predicted value", ylabel="real return")
    charts.add_legend(panel)
    return figure


def _padded(rows: Sequence) -> np.ma.MaskedArray:
    longest = max(map(len, rows))
    return np.ma.masked_invalid([[*row, *[np.nan] * (longest - len(row))] for row in rows])


def _band(panel: Axes, rows: Sequence, colour: str, label: str = "") -> None:
    padded = _padded(rows)
    tokens, mean, deviation = np.arange(padded.shape[1]) + 1, padded.mean(0), padded.std(0)
    panel.plot(tokens, mean, color=colour, linewidth=1.2, label=label)
    panel.fill_between(tokens, mean - deviation, mean + deviation, color=colour, alpha=0.2, lw=0)


def _replay(lines: Sequence[Line]) -> Figure:
    """Text on a grid of characters, each on the colour of its token's value."""
    sides = [_character_rows(line) for line in lines]
    height, width = max(map(len, sides)), len(sides) * (_REPLAY_COLUMNS + 2)
    inches = np.array([width * _CHARACTER_WIDTH, height * _LINE_HEIGHT]) * _REPLAY_POINTS / 72
    figure = Figure(tuple(inches), dpi=150)
    FigureCanvasAgg(figure)
    panel, values = figure.add_axes((0, 0, 1, 1)), np.full((height, width), np.nan)
    font: dict[str, Any] = {
        "family": "DejaVu Sans Mono",
        "size": _REPLAY_POINTS,
        "parse_math": False,
    }
    for side, rows in enumerate(sides):
        left = side * (_REPLAY_COLUMNS + 2) + 1
        for number, row in enumerate(rows):
            values[number, left : left + len(row)] = [value for _, value in row]
            text = "".join(character for character, _ in row)
            panel.text(left - 0.5, number + 0.25, text, **font)
    panel.imshow(values, "RdBu", vmin=0, vmax=1, alpha=0.5, aspect="auto", interpolation="nearest")
    panel.set_axis_off()
    return figure


def _character_rows(line: Line) -> list[list[tuple[str, float]]]:
    rows = [[(each, np.nan) for each in f"{line['status']} (value: red 0, blue 1)"], []]
    for token, value in zip(line["tokens"], line["values"], strict=True):
        for character in token:
            if character == "\n" or len(rows[-1]) == _REPLAY_COLUMNS:
                rows.append([])
            if character != "\n":
                rows[-1].append((character if " " <= character <= "~" else "?", value))
    return rows[:_REPLAY_ROWS]
