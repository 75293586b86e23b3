"""The shapes that arrays may have: in a user's arrays, in one loop's observation and in a stored record."""

from collections.abc import Mapping, Sequence

from haltwise.utils.errors import InputError

Sizes = dict[str, int | None]  # each axis's size, or None for an axis that these arrays lack

# Each array's allowed axes. An observation lacks `loops`, and a row with one answer lacks `positions`.
SHAPES = {
    "predictions": ["rows loops", "rows loops positions"],
    "logits": ["rows loops choices", "rows loops positions choices"],
    "labels": ["rows positions"],
    "mask": ["rows positions"],
    "hidden_rows": ["rows"],
    "hidden": ["rows loops width", "rows loops positions width"],
    "gate_logits": ["rows loops", "rows loops positions"],
    "choice_lengths": ["rows choices"],
    "choice_sums": ["rows loops choices"],
    "signal": ["rows loops"],  # for each column signal/NAME
    "correct": ["rows loops"],
    "loss": ["rows loops"],
    "work": ["rows loops"],
    "position_depths": ["rows positions"],
    "position_difficulty": ["rows positions"],
    "ids": ["rows"],
    "groups": ["rows"],
    "tokens": ["rows"],
    "difficulty": ["rows"],
    "trained_on": ["rows"],
}

_FIX = "check that no axes are swapped, and drop any axis of size 1"
_FIXES = {
    "logits": "for a binary head with one logit z, give [0, z]",
    "labels": f"give class numbers and not one-hot vectors, {_FIX}",
}


def check_shapes(shapes: Mapping[str, Sequence[int]], *, fix: str = "", **known: int | None) -> Sizes:
    """Refuse shapes that `SHAPES` does not allow, or that disagree. Returns the size of each axis.

    `known` has the sizes that the caller knows. The first shape decides the others, and whether there are
    positions, so give the logits or the predictions first. `fix` replaces the usual advice.
    """
    sizes: Sizes = dict(known)
    for name, shape in shapes.items():
        if name == "mask" and not sizes.get("positions"):
            raise InputError(f"mask needs logits with an axis of positions; {fix or 'leave it out'}")
        allowed = _allowed_axes(name, sizes)
        axes = next((axes for axes in allowed if _fits(shape, axes, sizes)), None)
        if axes is None:
            expected = " or ".join(dict.fromkeys(_describe(axes, sizes) for axes in allowed))
            advice = fix or _FIXES.get(name, _FIX)
            raise InputError(f"{name} has shape {list(shape)}, not {expected}; {advice}")
        sizes.update(zip(axes, shape, strict=True))
        sizes.setdefault("positions", None)
    return sizes


def check_observed_shapes(shapes: Mapping[str, Sequence[int]], rows: int) -> None:
    """Refuse an observation of this many rows whose shapes are not those that `observe` promises."""
    fix = "take the answer's position, squeeze any axis of size 1, and have select cut the state to its rows"
    check_shapes({"logits": shapes["logits"], **shapes}, fix=fix, rows=rows, loops=None)


def _allowed_axes(name: str, sizes: Sizes) -> list[list[str]]:
    absent = {axis for axis, size in sizes.items() if size is None}
    return [[axis for axis in form.split() if axis not in absent] for form in SHAPES[name.partition("/")[0]]]


def _fits(shape: Sequence[int], axes: Sequence[str], sizes: Sizes) -> bool:
    return len(shape) == len(axes) and all(
        size == sizes[axis] if axis in sizes else size > 0 for axis, size in zip(axes, shape, strict=True)
    )


def _describe(axes: Sequence[str], sizes: Sizes) -> str:
    return f"[{', '.join(f'{axis}={sizes[axis]}' if axis in sizes else axis for axis in axes)}]"
