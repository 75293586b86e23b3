"""`haltwise.load`: open a checkpoint of any known kind."""

from haltwise.runtime.model import Model
from haltwise.storage import PathLike


def load(source: PathLike, *, device: str = "auto", dtype: str = "auto") -> Model:
    raise NotImplementedError
