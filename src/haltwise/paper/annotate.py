"""What a report gains when it is set against the paper: the claims, Table 3, and citations."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from haltwise.experiments.summary import (
    Check,
    Claim,
    EvaluationStudy,
    EvaluationSummary,
    ExperimentSummary,
    StudySummary,
    Summary,
)
from haltwise.reporting.evaluation import accuracy_and_depth, gain
from haltwise.reporting.pieces import Figure, Page, Part, Table, number, sentences
from haltwise.reporting.study import FEW_RUNS

FOOTNOTE = (
    "The paper is Popescu, Sáez de Ocáriz Borde and Liò, Adaptive Depth in Looped Transformers, "
    "arXiv:2607.20519."
)
# The paper's counterpart of each piece, by the piece's kind and name.
COUNTERPARTS = {
    ("figure", "forced-exits"): "Figure 1",
    ("figure", "readouts"): "Figure 2",
    ("figure", "signals"): "Figure 3",
    ("figure", "lead"): "Figure 4",
    ("figure", "exits-by-difficulty"): "Figure 5",
    ("figure", "exit-mass"): "Figure 5",
    ("figure", "refits"): "Figure 6",
    ("figure", "frontiers"): "Figure 7",
    ("table", "readouts"): "Table 1",
    ("table", "objectives"): "Table 2",
    ("table", "operating-points"): "Table 3",
    ("table", "time-by-readout"): "Table 4",
}
STUDY_CAPTION = (
    "A saving is a share of the rival's loops, at an accuracy that both reach. With several seeds, the "
    "one-sided 95% bounds in brackets must clear the margin."
)
OURO_CAPTION = (
    "A lead is in points of test accuracy, with both tuned on validation data to one mean depth. The "
    "one-sided 95% bounds in brackets must clear the margin: over tasks for the mean, and for all pairs at "
    "once for the greatest."
)


def annotate(page: Page, summary: Summary) -> None:
    """Set a page against the paper, in place, if its summary has claims or published results."""
    cited: list[Part] = []
    match summary:
        case StudySummary():
            for part, experiment in zip(page.parts[1:], summary.experiments, strict=True):
                if experiment.claims:
                    cited.append(part)
                    part.sections["Claims"] = [
                        _claims(experiment.claims, "The paper's claims, on this experiment", STUDY_CAPTION)
                    ]
                    part.facts["Training targets"] += "; the paper trains on the answer alone"
            if len(cited) > 1:
                page.parts[0].sections[""].append(_overview(summary.experiments))
        case EvaluationSummary(paper=published) if published:
            cited = page.parts
            cited[0].sections["Operating points"].append(_table_3([summary]))
        case EvaluationStudy(claims=claims) if claims and summary.finished:
            cited = page.parts
            cited[0].sections["Claims"] = [_claims(claims, "The paper's claim on Ouro", OURO_CAPTION)]
            cited[0].sections[""].append(_table_3(summary.finished))
    for pieces in (pieces for part in cited for pieces in part.sections.values()):
        for index, piece in enumerate(pieces):
            # A page with several figures of one kind numbers them.
            if isinstance(piece, Figure | Table) and (
                own := COUNTERPARTS.get((piece.kind, piece.name.rstrip("-0123456789")))
            ):
                pieces[index] = replace(piece, caption=sentences(piece.caption, f"The paper's {own}."))
    if cited:
        page.footnote = FOOTNOTE


def terminal_tables(summary: Summary) -> Iterator[Table]:
    """What the terminal adds to a summary that has claims or published results."""
    match summary:
        case StudySummary() if len(summary.runs) > FEW_RUNS and any(
            each.claims for each in summary.experiments
        ):
            yield _overview(summary.experiments)
        case EvaluationSummary(paper=published) if published:
            yield _table_3([summary])
        case EvaluationStudy(claims=claims) if claims and summary.finished:
            yield _table_3(summary.finished)


def _claims(claims: Sequence[Claim], title: str, caption: str) -> Table:
    rows = [
        [f"{each.id}. {each.claim}", _verdict(each), "\n".join(map(_check, each.checks)), each.paper]
        for each in claims
    ]
    return Table(
        title,
        ["Claim", "Verdict", "Measured here", "In the paper"],
        rows,
        name="claims",
        caption=caption,
        words=4,
    )


def _overview(experiments: Sequence[ExperimentSummary]) -> Table:
    judged = [experiment for experiment in experiments if experiment.claims]
    rows = [
        [f"{each[0].id}. {each[0].claim}", *map(_verdict, each)]
        for each in zip(*(e.claims for e in judged), strict=False)
    ]
    header = ["Claim", *(experiment.name or "Verdict" for experiment in judged)]
    return Table("The paper's claims", header, rows, name="all-claims", words=len(header))


def _table_3(runs: Sequence[EvaluationSummary]) -> Table:
    rows = []
    for run in runs:
        if best := run.table.get("best"):
            theirs = [run.paper.gate, run.paper.best] if run.paper else []
            gate, readout = [f"{100 * each['accuracy']:.1f} / {each['depth']:.2f}" for each in theirs] or [
                "N/A",
                "N/A",
            ]
            rows.append(
                [
                    run.name,
                    best.readout,
                    number(run.accuracy and 100 * run.accuracy, ".1f"),
                    accuracy_and_depth(run.table.get("gate")),
                    gate,
                    accuracy_and_depth(best),
                    readout,
                    gain(best.against_gate) or "N/A",
                ]
            )
    departures = sorted({key for run in runs if run.paper for key in run.paper.departures})
    return Table(
        sentences(
            "The paper's Table 3, measured",
            departures and f"(not a reproduction; changed: {', '.join(departures)})",
        ),
        ["Run", "Readout", "Full depth", "Gate", "Paper's gate", "Best", "Paper's best", "Best minus gate"],
        rows,
        name="table-3",
        caption="Cells are accuracy % / mean depth on test data, at uncertified points. The last column is "
        "in points, with its paired 95% interval. The paper does not say how it picks its points, so "
        "depths need not match.",
        words=2,
    )


def _verdict(claim: Claim) -> str:
    return f"{claim.status}\n{'; '.join(claim.notes)}".strip()


def _check(check: Check) -> str:
    def show(value: float) -> str:
        forms = {"share": f"{value:.1%}", "points": f"{100 * value:.1f}", "times": f"{value:.2f}×"}
        return forms.get(check.unit, f"{value:.2f}")

    outcome: str = check.status
    if check.mean is not None:
        bounds = (
            "" if check.low is None or check.high is None else f" [{show(check.low)}, {show(check.high)}]"
        )
        outcome = f"{show(check.mean)}{bounds} (needs {check.side} {show(check.margin)}); {outcome}"
    return "; ".join([f"{check.statistic[:1].upper()}{check.statistic[1:]}: {outcome}", *check.notes]) + "."
