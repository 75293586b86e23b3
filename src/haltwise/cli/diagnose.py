from pathlib import Path
from typing import Annotated

from tyro.conf import arg

from haltwise.cli.options import Json, Signals
from haltwise.cli.results import load_records, show
from haltwise.utils.errors import error_context


def diagnose(
    val: Path,
    test: Path,
    /,
    *,
    target: float | None = None,
    reference: Annotated[tuple[Path, Path] | None, arg(metavar="VAL TEST")] = None,
    readout: str | None = None,
    budget: float | None = None,
    tolerance: float = 0.01,
    signals: Signals = (),
    json: Json = False,
) -> None:
    """Say whether the readout or the trajectory is at fault.

    Args:
        val: The validation record, or an .npz file of arrays.
        test: The test record, of the same model on other examples.
        target: The accuracy that you want, as a fraction.
        reference: Another model's two records of the same examples, to hold this trajectory to.
        readout: The readout that you rely on; by default the gate, or fixed depth where there is none.
        budget: The mean depth to compare at; by default a tenth more than the best readout needs.
        tolerance: A gap in accuracy within this does not count.
    """
    import haltwise as hw

    paths = [val, test, *(reference or ())]
    records = load_records(paths, signals)
    with error_context(" and ".join(dict.fromkeys(map(str, paths)))):
        diagnosis = hw.diagnose(
            records[0],
            records[1],
            target=target,
            reference=(records[2], records[3]) if reference else None,
            readout=readout,
            budget=budget,
            tolerance=tolerance,
        )
    show(diagnosis, json=json)
