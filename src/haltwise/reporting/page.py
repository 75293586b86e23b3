"""HTML for a notebook, and a folder's offline page, with each chart and table as a file too."""

from base64 import b64encode
from collections.abc import Iterable, Iterator
from pathlib import Path

import vl_convert
from jinja2 import Environment, PackageLoader, StrictUndefined

from haltwise.experiments.summary import EvaluationStudy, EvaluationSummary, StudySummary, Summary
from haltwise.reporting import evaluation, study
from haltwise.reporting.charts import VEGA_LITE, to_svg
from haltwise.reporting.figures import notebook_chart
from haltwise.reporting.pieces import Figure, Note, Page, Piece, Table
from haltwise.utils.result import Result
from haltwise.utils.storage import atomic, write_csv, write_text
from haltwise.version import __version__

TEMPLATES = Environment(
    loader=PackageLoader("haltwise.reporting"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def page_of(summary: Summary) -> Page:
    match summary:
        case StudySummary():
            parts = study.parts(summary)
        case EvaluationSummary():
            parts = evaluation.parts(summary)
        case EvaluationStudy():
            parts = evaluation.study_parts(summary)
    return Page(summary.type, summary.name, summary.description, summary.finding, parts)


def summary_pieces(result: Result) -> Iterator[Piece]:
    """What a terminal shows of a summary. Any other result is shown as its repr."""
    match result:
        case StudySummary():
            yield from study.terminal(result)
        case EvaluationSummary():
            yield from evaluation.terminal(result)
        case EvaluationStudy():
            yield from evaluation.study_terminal(result)
        case _:
            yield Note(repr(result))


def write_page(page: Page, folder: Path) -> None:
    """Write `report.html` and `figures/`."""
    exported = [
        (part.stem(p), p) for part in page.parts for p in part.pieces() if isinstance(p, Figure | Table)
    ]
    lead = next((piece for _, piece in exported if isinstance(piece, Figure)), None)
    for stem, piece in exported:
        if isinstance(piece, Table):
            write_csv(folder / "figures" / f"{stem}.csv", piece.header, piece.rows)
            continue
        svg = to_svg(piece.spec)
        write_text(folder / "figures" / f"{stem}.svg", svg)
        _write_bytes(folder / "figures" / f"{stem}.pdf", vl_convert.svg_to_pdf(svg))
        if piece is lead:
            _write_bytes(folder / "figures" / "lead.png", vl_convert.svg_to_png(svg, scale=2))
    vega = vl_convert.javascript_bundle(vl_version=VEGA_LITE)  # type: ignore[call-arg]  # a wrong stub
    html = TEMPLATES.get_template("page.html").render(page=page, version=__version__, vega=vega)
    write_text(folder / "report.html", html)


def notebook_html(result: Result, pieces: Iterable[Piece]) -> str:
    spec = notebook_chart(result)
    image = spec and b64encode(to_svg(spec).encode()).decode()
    return TEMPLATES.get_template("notebook.html").render(pieces=list(pieces), image=image)


def _write_bytes(file: Path, content: bytes) -> None:
    with atomic(file) as temporary:
        temporary.write_bytes(content)
