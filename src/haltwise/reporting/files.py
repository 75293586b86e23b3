"""HTML for a notebook, and a folder's offline page, with each chart and table as a file too."""

from base64 import b64encode
from collections.abc import Iterable
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from haltwise.reporting.drawing import draw
from haltwise.reporting.figures import notebook_chart
from haltwise.reporting.pieces import Figure, Page, Piece, Table
from haltwise.utils.result import Result
from haltwise.utils.storage import write_bytes, write_csv, write_text
from haltwise.version import __version__

TEMPLATES = Environment(
    loader=PackageLoader("haltwise.reporting"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def write_page(page: Page, folder: Path) -> None:
    """Write `report.html` and `figures/`."""
    exported = [
        (part.stem(p), p) for part in page.parts for p in part.pieces() if isinstance(p, Figure | Table)
    ]
    figures = [(stem, piece) for stem, piece in exported if isinstance(piece, Figure)]
    drawn = draw([piece.spec for _, piece in figures], for_page=True)
    for stem, piece in exported:
        if isinstance(piece, Table):
            write_csv(folder / "figures" / f"{stem}.csv", piece.header, piece.rows)
    names = {
        f"{at}.{kind}": f"{stem}.{kind}" for at, (stem, _) in enumerate(figures) for kind in ("svg", "pdf")
    }
    for key, name in (names | {"0.png": "lead.png"}).items():
        if key in drawn:
            write_bytes(folder / "figures" / name, drawn[key])
    vega = drawn.get("vega.js", b"").decode()
    write_text(
        folder / "report.html",
        TEMPLATES.get_template("page.html").render(page=page, version=__version__, vega=vega),
    )


def notebook_html(result: Result, pieces: Iterable[Piece]) -> str:
    spec = notebook_chart(result)
    image = spec and b64encode(draw([spec], for_page=False).get("0.svg", b"")).decode()
    return TEMPLATES.get_template("notebook.html").render(pieces=list(pieces), image=image)
