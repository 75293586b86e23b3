"""How results and records show themselves.

They lie below the code that words and draws them, so the package provides that code when it is imported.
"""

from collections.abc import Callable
from typing import Any, Protocol


class Display(Protocol):
    def as_text(self, result: Any) -> str: ...

    def as_html(self, result: Any) -> str: ...

    def show_row(self, record: Any, row: int, policy: Any, shape: tuple[int, int] | None) -> None: ...


current: Callable[[], Display]
