"""A comparison or a diagnosis as HTML for a notebook: text, tables and a chart, with no script."""

from base64 import b64encode
from collections.abc import Iterable, Sequence

from haltwise.reporting import charts
from haltwise.reporting.figures import DEPTH, READOUT_LOOKS
from haltwise.reporting.files import TEMPLATES
from haltwise.reporting.pieces import readout_name
from haltwise.utils.errors import escape_json
from haltwise.utils.storage import Json

Block = str | tuple[str, Sequence[str], Sequence[Sequence[object]]]  # a paragraph, or title, header and rows


def notebook_html(result: Json, blocks: Iterable[Block]) -> str:
    """For a result's `to_json()` and `_blocks()`."""
    spec = _chart(escape_json(result))
    image = spec and b64encode(charts.to_svg(spec).encode()).decode()
    return TEMPLATES.get_template("notebook.html").render(blocks=list(blocks), image=image)


def _chart(result: Json) -> Json | None:
    if "frontiers" in result:
        rows = [
            {"curve": readout_name(name), "x": point["test"]["depth"], "accuracy": point["test"]["accuracy"]}
            for name, frontier in result["frontiers"].items()
            for point in frontier["points"]
        ]
    elif "readout_gap" in result:
        forced = result["evidence"]["forced_exits"]["accuracy"]
        rows = [
            {"curve": "fixed depth", "x": loop, "accuracy": value} for loop, value in enumerate(forced, 1)
        ]
        for role in ("examined", "best", "reference"):
            if tuned := result[role]:
                point = {
                    "x": tuned["depth"],
                    "accuracy": tuned["accuracy"],
                    "mark": f"{tuned['accuracy']:.1%}",
                }
                rows.append({"curve": f"{role}: {readout_name(tuned['readout'])}", **point})
    else:
        return None
    roles = {"examined": charts.ORANGE, "best": charts.BLUE, "reference": charts.GREEN}
    looks = READOUT_LOOKS | {
        row["curve"]: charts.Look(roles[row["curve"].partition(":")[0]]) for row in rows if "mark" in row
    }
    return charts.curves(
        [row | {"panel": "Test data"} for row in rows], looks, x=DEPTH, loops=result["loops"]
    )
