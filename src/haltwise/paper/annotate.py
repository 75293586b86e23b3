"""What a report gains when it is set against the paper: the claims, Table 3, and citations."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from haltwise.experiments.summary import Check, Claim, ExperimentSummary, FinishedRun, Summary
from haltwise.reporting.overview import FEW_RUNS
from haltwise.reporting.pieces import Columns, Figure, Page, Table, sentences, table
from haltwise.reporting.run_tables import gate_and_readout_columns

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
    ("table", "readouts"): "Table 1",
    ("table", "objectives"): "Table 2",
    ("table", "time-by-readout"): "Table 4",
}
OURO_COUNTERPARTS = {("figure", "readouts"): "Figure 7", ("table", "operating-points"): "Table 3"}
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
    judged = [experiment for experiment in summary.experiments if experiment.claims]
    cited = [page.experiments[experiment.name] for experiment in judged]
    for part, experiment in zip(cited, judged, strict=True):
        title = "The paper's claims, on this experiment"
        part.sections["Claims"] = [_claims(experiment.claims, title, STUDY_CAPTION)]
    if len(judged) > 1:
        page.opening.sections[""].append(_overview(judged))
    if _has_table_3(summary):
        cited = page.parts
        is_alone = summary.type == "evaluation"
        section = page.parts[-1].sections["Operating points"] if is_alone else page.opening.sections[""]
        section.extend(_table_3(summary.finished))
    if summary.claims and summary.finished:
        page.opening.sections["Claims"] = [_claims(summary.claims, "The paper's claim on Ouro", OURO_CAPTION)]
    counterparts = COUNTERPARTS if judged else OURO_COUNTERPARTS
    for pieces in (pieces for part in cited for pieces in part.sections.values()):
        for index, piece in enumerate(pieces):
            if isinstance(piece, Figure | Table) and (own := counterparts.get((piece.kind, piece.name))):
                pieces[index] = replace(piece, caption=sentences(piece.caption, f"The paper's {own}."))
    if cited:
        page.footnote = FOOTNOTE


def terminal_tables(summary: Summary) -> Iterator[Table]:
    """What the terminal adds to a summary that has claims or published results."""
    judged = [experiment for experiment in summary.experiments if experiment.claims]
    if judged and len(summary.runs) > FEW_RUNS:
        yield _overview(judged)
    if _has_table_3(summary):
        yield from _table_3(summary.finished)


def _has_table_3(summary: Summary) -> bool:
    is_asked = summary.claims or (summary.type == "evaluation" and summary.finished[0].paper)
    return bool(is_asked and summary.finished)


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


def _overview(judged: Sequence[ExperimentSummary]) -> Table:
    rows = [
        [f"{each[0].id}. {each[0].claim}", *map(_verdict, each)]
        for each in zip(*(e.claims for e in judged), strict=False)
    ]
    header = ["Claim", *(experiment.name or "Verdict" for experiment in judged)]
    return Table("The paper's claims", header, rows, name="all-claims", words=len(header))


def _table_3(runs: Sequence[FinishedRun]) -> Iterator[Table]:
    def published(run: FinishedRun, role: str) -> str:
        point = run.paper and getattr(run.paper, role)
        return f"{100 * point['accuracy']:.1f} / {point['depth']:.2f}" if point else "N/A"

    columns: Columns = {}
    for heading, getter in gate_and_readout_columns().items():
        columns[heading] = getter
        if heading in ("Gate", "Best"):
            columns[f"Paper's {heading.lower()}"] = partial(published, role=heading.lower())
    departures = sorted({key for run in runs if run.paper for key in run.paper.departures})
    title = sentences(
        "The paper's Table 3, measured",
        departures and f"(not a reproduction; changed: {', '.join(departures)})",
    )
    caption = (
        "Cells are accuracy % / mean depth on test data, at uncertified points. The last column is in "
        "points, with its paired 95% interval. The paper does not say how it picks its points, so depths "
        "need not match."
    )
    listed = [run for run in runs if run.table and run.table.get("best")]
    return table(title, listed, columns, name="table-3", caption=caption, words=2)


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
