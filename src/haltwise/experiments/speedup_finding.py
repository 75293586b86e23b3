"""What `speedup` shipped, in sentences: how fast it is, why it is no faster, and what would be."""

from collections.abc import Iterator

from haltwise.analysis.statement import counted, percent
from haltwise.experiments.results import Analysis, Outlook, Shipping
from haltwise.inference.timing import Rival, Timing

ORIGINAL = "the original"
WORTH_SAYING = 1.05  # a gain


def speedup_sentences(run: Analysis, shipping: Shipping, timing: Timing | None) -> Iterator[str]:
    """The first is the headline."""
    assert run.policy
    test = run.policy.test
    calibration = run.policy.calibration
    rivals = (timing and timing.rivals) or ()
    depth = f"runs {test.depth:.2f} of {run.loops} {run.step}s on average"
    if test.depth == run.loops:
        depth = f"runs all {run.loops} {run.step}s"
    status = (
        "certified"
        if calibration.certified
        else "exact"
        if shipping.arithmetic == "float32"
        else "uncertified"
    )
    yield f"The {status} export is in {shipping.arithmetic}, and {depth}."
    for name in dict.fromkeys(each.name for each in rivals):
        alone, batched = (each for each in rivals if each.name == name)
        yield (
            f"Against {name}, it is {alone.speedup:.2f} times as fast on one input, and "
            f"{batched.speedup:.2f} times in batches of {batched.batch_size}."
        )
    rows = "the test inputs" if run.unit == "candidate" else counted(run.test_rows, f"test {run.unit}")
    yield f"On {rows}, its agreement with the original is {test.accuracy:.1%}."
    yield from _why_no_faster(run, shipping, rivals)
    offered = 1.0  # by a tighter budget
    for each in shipping.outlook:
        if each.gain >= WORTH_SAYING * (1 if each.more_rows else offered):
            offered = each.gain
            yield _advice(each)


def _why_no_faster(run: Analysis, shipping: Shipping, rivals: tuple[Rival, ...]) -> Iterator[str]:
    assert run.policy
    calibration = run.policy.calibration
    budget = percent(calibration.max_drop)
    if calibration.method == "too few":
        yield (
            f"Neither int8 nor an early exit can be certified at {budget} on {calibration.n:,} validation "
            f"{calibration.units}; that takes at least {calibration.examples_needed:,}."
        )
    elif not shipping.int8_certified:
        yield (
            f"It is not in int8, which alone loses {shipping.int8_changes:.1%} on the validation rows, and "
            f"so could not be certified at {budget}. Plain int8 has no such bound."
        )
    elif any(each.speedup < 1 for each in rivals):
        own_int8 = ", and for quantising each token by itself, which changes fewer answers than plain int8"
        also = own_int8 if shipping.arithmetic == "int8" else ""
        yield f"Its exits save too little at {budget} to pay for checking them{also}."


def _advice(outlook: Outlook) -> str:
    gain = f"an estimated {outlook.gain:.2f} times as fast as now"
    gain += f", in {outlook.arithmetic} at a depth of {outlook.depth:.2f}"
    if outlook.more_rows:
        return f"With many more texts, it could become {gain}."
    return f"With --max-drop {outlook.max_drop:g}, it would be {gain}."
