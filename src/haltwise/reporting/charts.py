"""The kinds of chart. Each takes rows of data, one panel for each `panel`, and gives a Vega-Lite spec.

Names from a summary only ever appear as data or as titles, never as a field or in an expression.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import altair as alt

from haltwise.utils.storage import Json

INK, FAINT, GREY = "#1d2433", "#e6e9ef", "#6b7385"
BLUE, ORANGE, PLUM, GREEN, SKY, GOLD = "#0b62b0", "#dd5f0b", "#b0479a", "#0a8f68", "#58b0e8", "#d9a400"
SOLID = (1, 0)
DASHED = (6, 4)
DOTTED = (2, 3)
PAGE_WIDTH = 1000

ACCURACY = alt.Axis(format=".1~%", tickCount=6)
STYLE: Json = {
    "font": "Helvetica, Arial, Liberation Sans, sans-serif",
    "background": "white",
    "padding": 10,
    "view": {"stroke": None},
    "mark": {"aria": False},  # else an SVG spells out every point
    "axis": {"labelFontSize": 12, "titleFontSize": 13, "titleFontWeight": "normal", "titlePadding": 8}
    | {"labelColor": GREY, "titleColor": INK, "gridColor": FAINT, "domain": False, "tickColor": FAINT},
    "legend": {"labelFontSize": 13, "titleFontSize": 13, "titleFontWeight": "normal", "labelLimit": 280}
    | {"labelColor": INK, "titleColor": INK, "symbolStrokeWidth": 2.5, "symbolSize": 400},
    "header": {"labelFontSize": 13, "labelFontWeight": "bold", "labelColor": INK, "labelPadding": 6},
}


class Look(NamedTuple):
    """How a curve is drawn."""

    colour: str
    dash: tuple[int, int] = SOLID


def curves(
    rows: Sequence[Json],
    looks: Mapping[str, Look],
    *,
    x: str,
    y: Literal["accuracy", "perplexity"] = "accuracy",
    title: str | None = None,
    loops: int | None = None,
    widest: int = 440,
) -> Json:
    """A line chart of rows of panel, curve, x, the measure `y` and perhaps an accuracy's sd.

    A row with a `mark` is a dot with that label, and no part of the line.
    """
    names = _distinct(rows, "curve")
    title = (title or y).capitalize()
    styles = [looks.get(name, Look(GREY, DOTTED)) for name in names]
    legend = alt.Legend(title=None, symbolType="stroke", symbolOpacity=1, rowPadding=3)
    picked = alt.selection_point(name="picked", fields=["curve"], bind="legend", toggle="true")
    colours = alt.Scale(domain=names, range=[look.colour for look in styles])
    dashes = alt.Scale(domain=names, range=[list(look.dash) for look in styles])
    fill = alt.Fill("curve:N", scale=colours, legend=None)
    base = alt.Chart().encode(
        x=_loops("x", x, loops) if loops else alt.X("x:Q", title=x, axis=alt.Axis(tickCount=5)),
        y=alt.Y(
            f"{y}:Q",
            title=title,
            scale=alt.Scale(zero=False),
            axis=ACCURACY if y == "accuracy" else alt.Axis(),
        ),
    )
    band = (
        base.transform_filter("isValid(datum.sd)")
        .transform_calculate(
            low="max(0, datum.accuracy - datum.sd)", high="min(1, datum.accuracy + datum.sd)"
        )
        .mark_area()
        .encode(y=alt.Y("low:Q", title=title), y2="high:Q", fill=fill)
        .encode(opacity=alt.when(picked).then(alt.value(0.13)).otherwise(alt.value(0)))
    )
    coloured = base.encode(color=alt.Color("curve:N", scale=colours, legend=legend))
    line = (
        coloured.transform_filter("!datum.mark")
        .mark_line(strokeWidth=2.4, strokeJoin="round", point=loops == 1)
        .encode(
            strokeDash=alt.StrokeDash("curve:N", scale=dashes, legend=legend),
            opacity=alt.when(picked).then(alt.value(1)).otherwise(alt.value(0.08)),
        )
    )
    hover = _hover(base.transform_filter(picked), ("curve:N", "Curve"), ("x:Q", x), (f"{y}:Q", title))
    layers = [line.add_params(picked), band, hover]
    if any("mark" in row for row in rows):
        marked = base.transform_filter("datum.mark").transform_filter(picked).encode(fill=fill)
        # Two dots may nearly coincide, so every second label goes below and to the right.
        sides = {"align": "'left' : 'right'", "dx": "4 : -11", "dy": "24 : 0"}
        place: Json = {key: alt.ExprRef(f"datum.order % 2 == 0 ? {both}") for key, both in sides.items()}
        marks = [row for row in rows if "mark" in row]
        if len(marks) == 1:  # its label is long, so it goes below and towards the middle
            place = {"align": "left" if marks[0]["x"] < (1 + (loops or 1)) / 2 else "right", "dy": 22}
        labels = marked.transform_window(order="row_number()", groupby=["panel"]).mark_text(
            fontSize=13, fontWeight="bold", **place
        )
        layers[2:2] = [
            marked.mark_circle(size=110, opacity=1, stroke="white", strokeWidth=1.5),
            labels.encode(text="mark:N"),
        ]
    return _panels(layers, rows, legend=220, widest=widest)


def exits_by_difficulty(rows: Sequence[Json], *, difficulty: str, title: str, loops: int) -> Json:
    """A line chart of rows of panel, label, difficulty, harder (which are dashed), loop and accuracy."""
    base = alt.Chart().encode(
        x=_loops("loop", "Depth", loops),
        y=alt.Y("accuracy:Q", title=title.capitalize(), scale=alt.Scale(domain=[0, 1]), axis=ACCURACY),
    )
    line = base.mark_line(strokeWidth=2.2, point=loops == 1).encode(
        color=_ramp(rows, "difficulty", difficulty),
        detail="label:N",
        strokeDash=alt.when("datum.harder").then(alt.value(DASHED)).otherwise(alt.value(SOLID)),
    )
    hover = _hover(base, ("label:N", "Difficulty"), ("loop:Q", "Depth"), ("accuracy:Q", title.capitalize()))
    return _panels([line, hover], rows, legend=100, columns=4)


def exit_mass(rows: Sequence[Json], *, difficulty: str) -> Json:
    """A heat map of rows of panel, label, loop and mass."""
    labels = _distinct(rows, "label")
    base = alt.Chart().encode(
        x=alt.X("loop:O", title="Depth", axis=alt.Axis(labelAngle=0, labelOverlap=True)),
        y=alt.Y(
            "label:O", title=difficulty, scale=alt.Scale(domain=labels), axis=alt.Axis(labelOverlap=True)
        ),
        tooltip=_tooltips(("label:N", "Difficulty"), ("loop:Q", "Depth"), ("mass:Q", "Exit mass")),
    )
    scale = alt.Scale(range=["#fdf8f3", "#f5a25d", "#9c3a00"], domain=[0, 1], interpolate="lab")
    shade = alt.Color("mass:Q", title="Exit mass", scale=scale, legend=alt.Legend(format=".0%"))
    figures = base.mark_text(fontSize=11).encode(
        text=alt.Text("mass:Q", format=".0%"),
        color=alt.when("datum.mass > 0.6").then(alt.value("white")).otherwise(alt.value(INK)),
    )
    roomy = len(labels) <= 15 and len(_distinct(rows, "loop")) <= 8
    return _panels(
        [base.mark_rect().encode(color=shade), *([figures] if roomy else [])], rows, legend=100, widest=340
    )


def signals_by_difficulty(rows: Sequence[Json], *, difficulty: str) -> Json:
    """A line chart of rows of panel, difficulty, harder, loop and value. The harder range is shaded."""
    axis = alt.Axis(tickMinStep=1, tickCount=6, format="~g", grid=False)
    x = alt.X("difficulty:Q", title=difficulty, scale=alt.Scale(zero=False, nice=False), axis=axis)
    base = alt.Chart().encode(x=x, y=alt.Y("value:Q", title="Mean signal", axis=alt.Axis(tickCount=5)))
    layers = [
        base.mark_line(strokeWidth=2.2).encode(color=_ramp(rows, "loop", "Depth"), detail="loop:N"),
        _hover(base, ("difficulty:Q", "Difficulty"), ("loop:Q", "Depth"), ("value:Q", "Mean")),
    ]
    if any(row["harder"] for row in rows):
        edge = max(row["difficulty"] for row in rows if not row["harder"])
        shade = (
            alt.Chart().transform_aggregate(difficulty="max(difficulty)").mark_rect(color=FAINT, opacity=0.6)
        )
        layers.insert(0, shade.encode(x=x, x2=alt.datum(edge)))
    spec = _panels(layers, rows, legend=170, columns=4)
    return spec | {"resolve": {"scale": {"y": "independent"}, "axis": {"x": "independent"}}}


def _panels(
    layers: Sequence[alt.Chart], rows: Sequence[Json], *, legend: int, columns: int = 3, widest: int = 440
) -> Json:
    """Panels that are as wide as the page allows beside a `legend` of that many pixels."""
    panels = _distinct(rows, "panel")
    columns = min(columns, len(panels))
    # Panels come prior by prior, so full rows tend to keep an objective in one column.
    if len(panels) % columns and not len(panels) % (columns - 1):
        columns -= 1
    width = min((PAGE_WIDTH - legend - 50) // columns - 24, widest)
    facet = alt.Facet("panel:N", title=None, sort=alt.EncodingSortField("place", op="min"))
    chart = alt.layer(*layers, data=alt.NamedData("rows")).properties(
        width=width, height=min(max(round(0.7 * width), 170), 360)
    )
    spec = chart.facet(facet, columns=columns).resolve_axis(x="independent").to_dict(validate=False)
    # Altair would copy and check each row, which takes longer than drawing it.
    data = [row | {"place": panels.index(row["panel"])} for row in rows]
    return spec | {"datasets": {"rows": data}, "config": STYLE}


def _loops(field: str, title: str, loops: int) -> alt.X:
    axis = alt.Axis(tickMinStep=1, tickCount=min(loops, 8), format="d")
    return alt.X(f"{field}:Q", title=title, scale=alt.Scale(domain=[1, loops], nice=False), axis=axis)


def _ramp(rows: Sequence[Json], field: str, title: str) -> alt.Color:
    kind = "O" if len(_distinct(rows, field)) <= 10 else "Q"
    scale = alt.Scale(scheme=alt.SchemeParams("viridis", extent=[0.9, 0.05]))
    return alt.Color(f"{field}:{kind}", title=title, scale=scale, legend=alt.Legend(format=".4~g"))


def _hover(base: alt.Chart, *fields: tuple[str, str]) -> alt.Chart:
    """Unseen points, since a line has one tooltip for its whole length."""
    return base.mark_circle(size=160, opacity=0).encode(tooltip=_tooltips(*fields))


def _tooltips(*fields: tuple[str, str]) -> list[alt.Tooltip]:
    """Vega-Lite puts a tooltip's title into an expression, so these must be our own words."""
    formats = {"accuracy:Q": ".2%", "mass:Q": ".1%"}
    return [
        alt.Tooltip(field, title=title, format=formats.get(field, ".4~r") if ":Q" in field else alt.Undefined)
        for field, title in fields
    ]


def _distinct(rows: Sequence[Json], key: str) -> list[Any]:
    return list(dict.fromkeys(row[key] for row in rows))
