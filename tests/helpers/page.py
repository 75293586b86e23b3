"""What a reader sees of a report."""

import re
from pathlib import Path


def text_of(folder):
    """The page without its scripts and styles, which hold the chart library."""
    html = Path(folder, "report.html").read_text(encoding="utf-8")
    return re.sub(r"<(script|style)\b.*?</\1>", "", html, flags=re.S)
