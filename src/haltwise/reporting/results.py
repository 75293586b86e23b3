"""The pieces that each kind of result is shown as, in a command's output, in `str` and in a notebook."""

from collections.abc import Iterator

import numpy as np

from haltwise.analysis.audit import Audit
from haltwise.analysis.compare import Comparison
from haltwise.analysis.evidence import Evidence, ForcedExits, Oracles
from haltwise.analysis.outcome import WORST_CLASSES
from haltwise.analysis.statement import ABOUT_POSITIONS, points_of
from haltwise.analysis.verdict import Diagnosis
from haltwise.core.certificate import Calibration
from haltwise.inference.export.folder import Export
from haltwise.inference.timing import Timing
from haltwise.reporting.notes import TERMS, verdict_note
from haltwise.reporting.pieces import Note, Piece, Table, cell, interval, sentences
from haltwise.utils.result import Result

SHOWN_LOOPS = 8  # as columns, unless all details are asked for


def pieces_of(result: Result, *, verbose: bool = True) -> Iterator[Piece]:
    """The answer comes first. The details follow only with `verbose`."""
    match result:
        case Comparison():
            yield from _comparison(result) if verbose else _cheapest_rules(result)
        case Diagnosis():
            yield from _diagnosis(result) if verbose else _verdict(result)
        case Evidence():
            yield from _evidence(result)
        case Calibration() | Audit():
            yield from _certificate(result) if verbose else [Note(result.statement)]
        case ForcedExits():
            yield _forced_exits(result)
        case Oracles():
            yield _oracles(result)
        case Timing():
            yield timing_table(result)
        case Export():
            yield Note(result.statement)
            yield Note(
                f"Wrote {result.folder} ({result.megabytes:.1f} MB), after checking its answers and depths "
                f"on {result.checked_texts:,} inputs. Its README.md shows how to run it."
            )
        case _:
            yield from _summary(result, verbose)


def _summary(result: Result, verbose: bool) -> Iterator[Piece]:
    """Any result that is no summary is shown as its repr."""
    # These import the trainer and every model, which the analysis of a record does not need.
    from haltwise.experiments.summary import Summary
    from haltwise.reporting.overview import terminal

    yield from terminal(result, verbose) if isinstance(result, Summary) else [Note(repr(result))]


def timing_note(timing: Timing, policy: str) -> Note:
    """A timing in sentences."""
    least, most = timing.speedup_range
    saving = timing.realised_saving
    return Note(
        sentences(
            f"Under the policy {policy}, the model is {timing.speedup:.2f} times as fast as at full depth "
            f"({least:.2f} to {most:.2f} over {timing.repeats} repeats of {timing.rows:,} rows).",
            f"Its mean depth is {timing.mean_depth:.2f} of {timing.loops}.",
            saving is not None
            and f"It saves {saving:.0%} of the time that the skipped depths are estimated to take.",
            timing.baseline and f"It is {timing.baseline.speedup:.2f} times as fast as your baseline.",
        )
    )


def timing_table(timing: Timing, title: str = "") -> Table:
    def speedup(value: float, least: float, greatest: float) -> str:
        return f"{value:.2f}× ({least:.2f} to {greatest:.2f} over {timing.repeats} repeats)"

    rows = [
        ("speed-up", speedup(timing.speedup, *timing.speedup_range)),
        ("ceiling, estimated", f"{timing.ceiling:.2f}×"),
        ("realised saving", cell(timing.realised_saving, ".0%")),
        ("mean depth", f"{timing.mean_depth:.2f} of {timing.loops}"),
        ("token-weighted depth", f"{timing.token_weighted_depth:.2f}"),
        ("under the policy", f"{timing.policy_seconds:.3g} s"),
        ("at full depth", f"{timing.full_seconds:.3g} s"),
        ("one depth, L", f"{timing.loop_seconds:.3g} s"),
        ("all else, F", f"{timing.fixed_seconds:.3g} s"),
    ]
    if baseline := timing.baseline:
        rows += [
            ("your baseline", f"{baseline.seconds:.3g} s"),
            ("speed-up over it", speedup(baseline.speedup, *baseline.speedup_range)),
            ("realised saving over it", cell(baseline.realised_saving, ".0%")),
        ]
    return Table(title, [f"{timing.rows:,} rows", timing.hardware], rows)


def _cheapest_rules(found: Comparison) -> Iterator[Piece]:
    ranked = sorted(found.frontiers.values(), key=lambda each: each.operating_point.validation.cost)
    points = [each.operating_point.test for each in ranked]
    best = ranked[0]
    pays_for_head = any(each.cost > each.depth for each in points)
    yield Note(
        sentences(
            f"On validation data, the cheapest exit rule that loses at most {points_of(found.max_drop)} of "
            f"accuracy is {best.readout}. On {found.test_rows:,} test rows it is {points[0].accuracy:.1%} "
            f"accurate at a mean depth of {points[0].depth:.2f} of {found.loops}, against "
            f"{found.forced_exits.accuracy[-1]:.1%} at full depth. These thresholds carry no "
            "guarantee; haltwise calibrate chooses one that does. The manual's page on readouts explains "
            "each rule.",
            found.by_position and ABOUT_POSITIONS,
        )
    )
    yield Table.of_columns(
        "Test results of each rule (readout), at the threshold that validation data chose",
        {
            "readout": [each.readout for each in ranked],
            "threshold": [cell(each.operating_point.threshold, ".4g") for each in ranked],
            "accuracy": [f"{point.accuracy:.1%}" for point in points],
            "mean depth": [f"{point.depth:.2f}" for point in points],
            "with the head's cost": [f"{each.cost:.2f}" for each in points] if pays_for_head else [],
        },
    )


def _verdict(found: Diagnosis) -> Iterator[Piece]:
    yield Note(sentences(found.verdict, found.warning), lists={"What to try next": found.next_steps})
    yield _by_difficulty(found.evidence, SHOWN_LOOPS)
    yield Note(TERMS)


def _by_difficulty(found: Evidence, most_loops: int) -> Table:
    overall = found.forced_exits.accuracy
    shown = np.unique(np.linspace(0, len(overall) - 1, most_loops).round().astype(int))
    levels = [
        *((each.label, each.rows, each.accuracy) for each in found.by_difficulty),
        ("all", found.rows, overall),
    ]
    return Table(
        f"Test accuracy when every row stops at the same depth{', by difficulty' if levels[1:] else ''}",
        ("difficulty" if levels[1:] else "", "rows", *(f"depth {at + 1}" for at in shown)),
        [(label, f"{rows:,}", *(f"{accuracy[at]:.1%}" for at in shown)) for label, rows, accuracy in levels],
    )


def _comparison(found: Comparison) -> Iterator[Piece]:
    frontiers = found.frontiers
    yield Note(
        f"Tuned on {found.validation_rows:,} validation rows; measured on {found.test_rows:,} test rows."
    )
    if found.by_position:
        yield Note(ABOUT_POSITIONS)
    yield from (_forced_exits(found.forced_exits), _oracles(found.oracles))
    if found.targets:
        yield Table(
            "D@X: the least mean depth that reaches X% accuracy (picks its point with test labels)",
            ("readout", *(f"D@{100 * target:g}" for target in found.targets)),
            [(name, *(cell(depth, ".2f") for depth in each.depth_at)) for name, each in frontiers.items()],
        )
    points = [each.operating_point.test for each in frontiers.values()]
    yield Table.of_columns(
        f"Cheapest on validation within {found.max_drop:.1%} of full depth (uncertified; "
        "differences in points, with 95% intervals)",
        {
            "readout": list(frontiers),
            "threshold": [cell(each.operating_point.threshold, ".4g") for each in frontiers.values()],
            "accuracy": [f"{point.accuracy:.1%}" for point in points],
            "by position": [cell(point.position_accuracy, ".1%") for point in points],
            "perplexity": [cell(point.perplexity, ",.1f") for point in points],
            "mean depth": [f"{point.depth:.2f}" for point in points],
            "by tokens": [f"{point.token_depth:.2f}" for point in points],
            "with logits' cost": [
                f"{point.cost:.2f}" if point.cost > point.depth else None for point in points
            ],
            "minus full depth": [interval(each.against_full_depth.accuracy) for each in frontiers.values()],
            "minus the gate": [
                each.against_gate and interval(each.against_gate.accuracy) for each in frontiers.values()
            ],
        },
    )
    if found.best_readout:
        yield Note(
            "Of the standard confidence and convergence readouts, validation data chooses "
            f"{found.best_readout}."
        )
    if constant := [name for name, each in frontiers.items() if each.constant]:
        yield Note(f"Constant, so no better than fixed depth: {', '.join(constant)}.")
    for name, each in frontiers.items():
        if each.test_rows < found.test_rows:
            yield Note(f"{name} is measured on the {each.test_rows:,} test rows that keep hidden states.")


def _diagnosis(found: Diagnosis) -> Iterator[Piece]:
    yield verdict_note(found)
    yield Table(
        f"Tuned to a mean depth of {found.budget:.2f}, on {found.test_rows:,} test rows",
        ("role", "readout", "accuracy", "mean depth"),
        [
            (role, each.readout, f"{each.accuracy:.1%}", f"{each.depth:.2f}")
            for role, each in found.roles.items()
        ],
    )
    gaps = {"readout": found.readout_gap, "trajectory": found.trajectory_gap}
    yield Table(
        f"Gaps against a tolerance of {100 * found.tolerance:g}",
        ("gap", "points [95% interval]", "status"),
        [(name, interval(gap), gap.status) for name, gap in gaps.items() if gap],
    )
    if probe := found.probe:
        yield Table.of_columns(
            f"A linear probe of the hidden states, fitted on {probe.fitted_on:,} and tested on "
            f"{probe.tested_on:,}",
            {
                "depth": list(range(1, found.loops + 1)),
                "the head": [f"{each:.1%}" for each in probe.head_accuracy],
                "the probe": [f"{each:.1%}" for each in probe.accuracy],
            },
        )
    yield from _evidence(found.evidence)


def _evidence(found: Evidence) -> Iterator[Piece]:
    yield from (_forced_exits(found.forced_exits), _oracles(found.oracles))
    loops = [f"depth {loop}" for loop, _ in enumerate(found.forced_exits.accuracy, 1)]
    if levels := found.by_difficulty:
        yield _by_difficulty(found, len(loops))
    if found.gate:
        masses = {level.label: level.exit_mass or () for level in levels} | {"all": found.gate.exit_mass}
        shares = [(label, *(f"{q:.1%}" for q in mass)) for label, mass in masses.items()]
        yield Table("The gate's exit mass", ("difficulty", *loops), shares)
    if found.ordering:
        orders = [(name, cell(value, "+.2f")) for name, value in found.ordering.items()]
        yield Table("Difficulty ordering (+1: harder always looks harder)", ("signal", "Spearman"), orders)
    if found.nulls:
        yield Table(
            "Gain over the null baselines at the same mean depth (points, with 95% intervals)",
            ("policy", "accuracy", "mean depth", "over mixed fixed depths", "over shuffled depths"),
            [
                (
                    null.policy,
                    f"{null.accuracy:.1%}",
                    f"{null.depth:.2f}",
                    interval(null.over_mixed),
                    interval(null.over_shuffled),
                )
                for null in found.nulls
            ],
        )


def _certificate(found: Calibration | Audit) -> Iterator[Piece]:
    yield Note(found.statement)
    drop = "drop" if found.labelled else "answers changed"
    worst = found.worst_classes if len(found.by_class) > WORST_CLASSES else None
    for title, kind, slices in (
        ("The classes that lose most", "class", worst),
        ("By class", "class", found.by_class),
        ("By difficulty", "difficulty", found.by_difficulty),
    ):
        if slices:
            rows = [(each.label, each.rows, f"{each.drop:.1%}", f"{each.depth:.2f}") for each in slices]
            yield Table(f"{title} (measured, not guaranteed)", (kind, "rows", drop, "mean depth"), rows)


def _forced_exits(found: ForcedExits) -> Table:
    accuracies = {"entirely right": found.whole_accuracy, "by position": found.position_accuracy}
    shown = accuracies if found.position_accuracy else {"accuracy": found.accuracy}
    columns: dict[str, list] = {
        "depth": list(range(1, len(found.loss) + 1)),
        **{name: [f"{value:.1%}" for value in values or ()] for name, values in shown.items()},
        "loss": [f"{value:.3f}" for value in found.loss],
        "perplexity": [cell(value, ",.1f") for value in found.perplexity],
        "calibration error": [f"{value:.3f}" for value in found.calibration_error],
    }
    return Table.of_columns("Forced exits", columns)


def _oracles(found: Oracles) -> Table:
    oracles = {"earliest correct depth": found.earliest_correct, "answer stays final": found.settled}
    rows = [(name, f"{oracle.accuracy:.1%}", f"{oracle.depth:.2f}") for name, oracle in oracles.items()]
    return Table("Oracles", ("oracle", "accuracy", "mean depth"), rows)
