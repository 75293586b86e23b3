"""One row of a record, loop by loop, for `Trajectories.show`. rich draws it in a terminal or a notebook."""

import math
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
from rich.columns import Columns
from rich.console import Console
from rich.panel import Panel
from rich.text import Text

from haltwise.analysis.evidence import depths_of_positions, settled_depths
from haltwise.core.labels import name_answer, name_positions
from haltwise.core.policy import Policy, check_is_policy
from haltwise.core.trajectories import Trajectories
from haltwise.reporting.pieces import Note, Table
from haltwise.reporting.terminal import plain, print_pieces
from haltwise.utils.errors import InputError

SMALLEST_GRID = 3  # fewer positions than its square are shown in a line, unless a shape is given


def show_row(record: Trajectories, row: int, policy: Policy | None, shape: tuple[int, int] | None) -> None:
    if not isinstance(row, Integral) or not -len(record) <= row < len(record):
        raise InputError(f"give the number of a row, from 0 to {len(record) - 1:,}, not {row!r}")
    one = record.take([row])
    if policy is None:
        exit_at = int(settled_depths(one)[0])
        mark = "final"
        why = "The answer stays final from depth {}."
    else:
        check_is_policy(policy)
        exit_at = int(policy.depths(one)[0])
        mark = "exit"
        why = "Under the policy it exits at depth {}."
    shape = _shape(one, shape)
    console = Console(highlight=False)
    mask = None if one.mask is None else one.mask[0]
    about = [f"Row {row}", *([] if one.difficulty is None else [f"difficulty {one.difficulty[0]:g}"])]
    if one.labelled and shape is None:
        about.append(f"label {name_answer(one.labels[0], one.class_names, mask)}")
    heading = Note(f"{', '.join(about)}. {why.format(exit_at)}")
    confidence = [f"{value:.1%}" for value in one.signal("top1")[0]]
    if shape is not None:
        legend = " Each grid has its least confident cell's confidence"
        legend += ", and a star after each wrong cell." if one.labelled else "."
        legend += f" The last grid shows {_about_depths(one).lower()}."
        print_pieces([replace(heading, text=heading.text + legend)], console)
        grids = (
            _grid(one, loop, shape, confidence[loop], mark if loop + 1 == exit_at else "")
            for loop in range(one.loops)
        )
        console.print(Columns([*grids, _panel(_depths(one), shape, "depths")]))
        return
    columns: dict[str, list] = {
        one.origin.step: list(range(1, one.loops + 1)),
        "answer": [name_answer(answer, one.class_names, mask) for answer in one.predictions[0]],
        "confidence": confidence,
        "correct": ["yes" if right else "no" for right in one.correct[0]] if one.labelled else [],
    }
    if policy is not None and policy.readout not in (None, "top1"):
        columns[policy.name] = [
            None if np.isnan(value) else f"{value:.4g}" for value in one.signal(policy.readout)[0]
        ]
    columns[""] = [f"← {mark}" if loop == exit_at else "" for loop in range(1, one.loops + 1)]
    print_pieces([heading, Table.of_columns("", columns)], console)
    if one.predictions.ndim > 2:
        print_pieces([Note(f"{_about_depths(one)}: {' '.join(_depths(one))}")], console)


def _depths(one: Trajectories) -> list[str]:
    return name_positions(depths_of_positions(one)[0], None, None if one.mask is None else one.mask[0])


def _about_depths(one: Trajectories) -> str:
    if one.position_depths is None:
        return "The depth from which each position is final"
    return "The depth at which each position stopped"


def _shape(one: Trajectories, shape: tuple[int, int] | None) -> tuple[int, int] | None:
    positions = one.predictions[0, 0].size
    if shape is None:
        side = math.isqrt(positions)
        return (side, side) if side * side == positions and side >= SMALLEST_GRID else None
    if (
        one.predictions.ndim == 2
        or np.shape(shape) != (2,)
        or min(shape) < 1
        or math.prod(shape) != positions
    ):
        raise InputError(
            f"shape must be (rows, columns) with {positions} cells, one for each position, not {shape!r}"
        )
    return shape


def _grid(one: Trajectories, loop: int, shape: tuple[int, int], confidence: str, mark: str) -> Panel:
    answer = one.predictions[0, loop]
    mask = None if one.mask is None else one.mask[0]
    cells = name_positions(answer, one.class_names, mask)
    wrong = (answer != one.labels[0]) & (True if mask is None else mask) if one.labelled else None
    title = f"{one.origin.step} {loop + 1}" + (f": {mark}" if mark else "")
    return _panel(
        cells, shape, title, wrong, subtitle=confidence, border_style="bold green" if mark else "dim"
    )


def _panel(cells: list[str], shape: tuple[int, int], title: str, wrong: Any = None, **look: Any) -> Panel:
    width = max(map(len, cells))
    text = Text(no_wrap=True)
    for index, name in enumerate(cells):
        is_wrong = wrong is not None and wrong[index]
        if index and not index % shape[1]:
            text.append("\n")
        text.append(plain(name.rjust(width) + ("*" if is_wrong else " "), "bold red" if is_wrong else ""))
    return Panel(text, title=title, expand=False, **look)
