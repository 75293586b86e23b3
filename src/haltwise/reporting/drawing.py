"""Draw charts in a process of their own, because the JavaScript engine aborts under `ulimit -v`."""

import json
import subprocess
import sys
from base64 import b64decode, b64encode
from collections.abc import Iterator, Sequence

from haltwise.utils.errors import log
from haltwise.utils.storage import Json


def draw(specs: Sequence[Json], *, for_page: bool) -> dict[str, bytes]:
    """The files that could be drawn, such as "0.svg" for the first chart.

    A page also gets each chart as PDF, the first as PNG, and "vega.js", which draws them in a browser.
    """
    from altair import VEGALITE_VERSION  # slow to import, and the other process does not need it

    request = json.dumps(
        {"specs": specs, "for_page": for_page, "version": VEGALITE_VERSION.rpartition(".")[0]}
    )
    child = subprocess.run(
        [sys.executable, "-P", "-m", __name__], input=request.encode(), capture_output=True
    )
    if child.returncode:
        said = next(
            filter(str.strip, child.stderr.decode(errors="replace").replace("#", "").splitlines()[::-1]), ""
        )
        cause = said if child.returncode == 1 else "it crashes where ulimit -v limits the address space"
        log.warning(
            f"the chart library failed ({cause:.200}), so some figures are missing; haltwise report tries "
            f"again"
        )
    files = (line.split() for line in child.stdout.split(b"\n")[:-1])
    return {name.decode(): b64decode(content) for name, content in files}


def _drawn(specs: Sequence[Json], for_page: bool, version: str) -> Iterator[tuple[str, bytes]]:
    import vl_convert

    if for_page:
        yield "vega.js", vl_convert.javascript_bundle(vl_version=version).encode()  # type: ignore[call-arg]
    for index, spec in enumerate(specs):
        # Without the points that are only there to be hovered over.
        layers = [layer for layer in spec["spec"]["layer"] if layer["mark"].get("opacity") != 0]
        still = spec | {"spec": spec["spec"] | {"layer": layers}}
        svg = vl_convert.vegalite_to_svg(still, vl_version=version, allowed_base_urls=[])
        yield f"{index}.svg", svg.encode()
        if for_page:
            yield f"{index}.pdf", vl_convert.svg_to_pdf(svg)
        if for_page and not index:
            yield "0.png", vl_convert.svg_to_png(svg, scale=2)


if __name__ == "__main__":
    for name, content in _drawn(**json.load(sys.stdin)):
        print(name, b64encode(content).decode(), flush=True)
