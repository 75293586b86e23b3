from pathlib import Path

from haltwise.cli.options import Json, Signals
from haltwise.cli.results import load_records, show
from haltwise.utils.errors import error_context


def compare(
    val: Path,
    test: Path,
    /,
    *,
    targets: tuple[float, ...] = (0.95, 0.98, 0.99),
    max_drop: float = 0.01,
    fit_gates: bool = False,
    signals: Signals = (),
    json: Json = False,
) -> None:
    """Compare all readouts: thresholds from validation data, results on test data.

    Args:
        val: The validation record, or an .npz file of arrays.
        test: The test record, of the same model on other examples.
        targets: The accuracies for D@X, as fractions.
        max_drop: Each readout's operating point is its cheapest within this drop on validation data.
        fit_gates: Add four gates, fitted on half of the validation record's hidden states.
    """
    import haltwise as hw
    from haltwise.analysis.fit_gate import fit_gates as fit_all

    records = load_records([val, test], signals)
    with error_context(f"{val} and {test}"):
        gates = fit_all(records[0]) if fit_gates else ()
        comparison = hw.compare(*records, gates=gates, targets=targets, max_drop=max_drop)
    show(comparison, json=json)
