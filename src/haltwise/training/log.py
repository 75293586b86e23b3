"""The training log: a JSON line at intervals, with each loop's loss, accuracy and exit mass."""

import json
from pathlib import Path
from typing import Any

from haltwise.errors import import_extra
from haltwise.storage import write_text

Entry = dict[str, Any]

MEASURES = ("loss", "accuracy", "exit_mass")


class Log:
    """Starts again from `entries`, so a resumed run's log has no step twice."""

    def __init__(self, path: Path, entries: list[Entry], *, tensorboard: bool) -> None:
        self.path, self.entries, self.board = path, entries, None
        write_text(path, "".join(json.dumps(entry) + "\n" for entry in entries))
        if tensorboard:
            import_extra("tensorboard", "tensorboard")
            from torch.utils.tensorboard import SummaryWriter

            self.board = SummaryWriter(
                path.parent / "tensorboard", purge_step=entries[-1]["step"] + 1 if entries else 0
            )

    def add(self, entry: Entry) -> None:
        self.entries.append(entry)
        try:
            with self.path.open("a", encoding="utf-8", newline="\n") as file:
                file.write(json.dumps(entry) + "\n")
        except OSError as error:
            raise OSError(f"{self.path}: could not be written ({error.strerror})") from None
        if self.board:
            for name in MEASURES:
                for loop, value in enumerate(entry[name], start=1):
                    self.board.add_scalar(f"{name}/loop {loop}", value, entry["step"])
            self.board.flush()


def read_log(path: Path, *, last: int = 0) -> list[Entry]:
    """The whole lines so far, or the `last` of them. Another process may be writing one more."""
    lines = path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines[-last:]]
