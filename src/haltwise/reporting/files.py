"""Write a folder's report: one page that needs no network, and each chart and table as a file."""

from pathlib import Path

import vl_convert
from jinja2 import Environment, PackageLoader, StrictUndefined

from haltwise.reporting import evaluation, study
from haltwise.reporting.charts import VEGA_LITE, to_svg
from haltwise.reporting.pieces import Figure, Part, Table
from haltwise.utils.errors import InputError, escape_json
from haltwise.utils.storage import Json, atomic, read_json, write_csv, write_text
from haltwise.version import __version__

# For each type of summary, what its page is made of.
PAGES = {"study": study.parts, "evaluation": evaluation.parts, "evaluation study": evaluation.study_parts}

TEMPLATES = Environment(
    loader=PackageLoader("haltwise.reporting"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def write_report(folder: Path) -> Path:
    """From `summary.json` alone, write `report.html` and `figures/`, and return the page's path."""
    heading, parts = _read(folder / "summary.json")
    exported = [(part.stem(p), p) for part in parts for p in part.pieces() if isinstance(p, Figure | Table)]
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
    page = TEMPLATES.get_template("page.html").render(
        summary=heading,
        parts=parts,
        version=__version__,
        vega=vl_convert.javascript_bundle(vl_version=VEGA_LITE),  # type: ignore[call-arg]  # a wrong stub
    )
    write_text(folder / "report.html", page)
    return folder / "report.html"


def _read(file: Path) -> tuple[Json, list[Part]]:
    if not file.exists():
        raise InputError(f"{file}: no such file; give the folder that a study wrote, its --out")
    summary = escape_json(read_json(file, "summary"))
    if (kind := str(summary.get("type"))) not in PAGES:
        raise InputError(f"{file}: a summary of type {kind!r} has no report; it needs a whole summary.json")
    try:
        heading = {key: str(summary[key]) for key in ("type", "name", "description", "finding")}
        return heading, PAGES[kind](summary)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{file}: damaged ({error!r}); run the study again, which rewrites it") from error


def _write_bytes(file: Path, content: bytes) -> None:
    with atomic(file) as temporary:
        temporary.write_bytes(content)
