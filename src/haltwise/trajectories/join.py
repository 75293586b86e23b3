"""Join records that were made in parts: by several processes, or over several sittings."""

from collections.abc import Sequence

import numpy as np

from haltwise.trajectories.record import Trajectories


def concatenate(parts: Sequence[Trajectories]) -> Trajectories:
    """The parts' rows, in order. They must come from one model, with ids and groups given for the whole."""
    first = parts[0]
    names = [name for name in first._columns if not name.startswith("hidden")]
    columns = {name: np.concatenate([part._columns[name] for part in parts]) for name in names}
    if hidden := [part.hidden for part in parts if part.hidden is not None]:
        starts = np.cumsum([0, *map(len, parts[:-1])])
        rows = [part.hidden_rows + start for part, start in zip(parts, starts, strict=True)]
        columns |= {"hidden": np.concatenate(hidden), "hidden_rows": np.concatenate(rows)}
    return Trajectories(columns, first._directions, first.origin)
