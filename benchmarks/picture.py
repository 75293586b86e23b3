"""Draw the README's table of results as docs/results.png: python benchmarks/picture.py"""

import re
from pathlib import Path

import altair as alt

ROOT = Path(__file__).parents[1]
ROW = r"^\| \[(\w+)\]\S+ (on \w+) \| (([\d.]+) of (\d+) \w+) \| (\S+) \| (\S+) \| (\S+) \|$"

rows = [
    {
        "name": f"{model} {data}",
        "fraction": float(depth) / int(full_depth),
        "full": 1,
        "depth": words,
        "result": f"{speedup} as fast; accuracy {full} → {early}",
    }
    for model, data, words, depth, full_depth, full, early, speedup in re.findall(
        ROW, (ROOT / "README.md").read_text(encoding="utf-8"), re.MULTILINE
    )
]
base = alt.Chart(alt.Data(values=rows), width=620, height=alt.Step(36)).encode(
    y=alt.Y(
        "name:N",
        sort=None,
        title=None,
        axis=alt.Axis(labelFontSize=13, labelPadding=8, ticks=False, domain=False),
    )
)
x, full = (alt.X(f"{key}:Q", axis=None, scale=alt.Scale(domain=[0, 1])) for key in ("fraction", "full"))
chart = alt.layer(
    base.mark_bar(color="#e4e7eb").encode(x=full),
    base.mark_bar(color="#0072b2").encode(x=x),
    base.mark_text(align="right", dx=-8, color="white", fontSize=13).encode(x=x, text="depth:N"),
    base.mark_text(align="right", dx=-8, fontSize=13).encode(x=full, text="result:N"),
    title=alt.Title("Depth that is run (blue) and skipped (grey), on average", anchor="start", frame="group"),
)
chart.configure_view(stroke=None).save(ROOT / "docs/results.png", scale_factor=2)
