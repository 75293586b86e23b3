"""The sentences that state what a calibration claims, and what a reader must know beside that."""

from collections.abc import Iterator

from haltwise.analysis.statistics import ROUNDING
from haltwise.core.certificate import Calibration, Outcome, Slice
from haltwise.core.record_format import Provenance

ABOUT_POSITIONS = "Accuracy here is the fraction of a row's positions that are right."


# By a task's own score: what that is, what an exit does that lowers it, and the bound without labels.
_OF_TASKS = {
    "label F1": (
        "the mean F1 of a text's set of labels",
        "changed the labels",
        "its labels' F1 against {reference}'s is on average at most {limit} short of 1",
    ),
    "entity F1": (
        "the mean F1 of a text's entities",
        "changed the entities",
        "its entities' F1 against {reference}'s is on average at most {limit} short of 1",
    ),
    "top k": (
        "the share of a query's top documents that is kept",
        "lost a top document",
        "it loses on average at most {limit} of {reference}'s top documents for a query",
    ),
    "top label": (
        "the share of texts that keep their label",
        "lost the top label",
        "at most {limit} of texts get another label than {reference}'s",
    ),
}


def about_the_score(loss: str, measure: str) -> str:
    return f"{measure.capitalize()} here is {_OF_TASKS[loss][0]}."


def statement(found: Calibration) -> str:
    """What a policy promises, and what it does not."""
    return " ".join(filter(None, [*_claim(found), *cautions(found, found.origin)]))


def cautions(found: Outcome, origin: Provenance) -> Iterator[str]:
    if found.by_position:
        yield ABOUT_POSITIONS
    if found.task_loss and _has_labels(found, origin):
        yield about_the_score(found.task_loss, "accuracy")
    if found.full_depth_accuracy is None:
        yield "Without labels, full-depth accuracy is unknown."
    elif origin.labels_from and found.task_loss:
        yield f"Even without exits, its agreement with the original is {found.full_depth_accuracy:.1%}."
    elif origin.labels_from:
        yield f"Full depth gives the original classifier's answer to {found.full_depth_accuracy:.1%} of rows."
    else:
        yield f"Full-depth accuracy is {found.full_depth_accuracy:.1%} on those rows."
    if found.chance_warning:
        yield (
            f"Warning: that is no better than always giving the commonest label "
            f"({found.majority_rate:.1%}), so keeping it means little."
        )
    if found.better_depth:
        yield (
            f"Warning: that is a weak reference, since fixed depth {found.better_depth} scores "
            f"{found.better_depth_accuracy:.1%}. To keep that accuracy, use --against best."
        )
    if found.reference_accuracy is not None:
        yield f"The reference, {found.reference}, scores {found.reference_accuracy:.1%}."
    if found.position_accuracy is not None and found.full_depth_position_accuracy:
        yield _about_positions(found.position_accuracy, found.full_depth_position_accuracy, found.max_drop)
    if found.worst_classes:
        yield f"The class that loses most is {worst_class(found.worst_classes[0])}."
    elif found.worst_classes is not None and found.depth != found.loops:
        yield "No class loses anything on those rows."
    if ruined := [each.label for each in found.worst_classes or () if each.loses_most]:
        lose = "these classes lose most of their" if ruined[1:] else "this class loses most of its"
        yield (
            f"Warning: {lose} {'accuracy' if _has_labels(found, origin) else 'answers'}: "
            f"{', '.join(ruined)}. To bound the drop in every class, use --max-class-drop."
        )
    if origin.unit == "candidate" and found.test:
        yield f"Those rows are the documents or labels of {found.n:,} inputs, each of which counts once."
    elif found.n < found.rows and found.test:
        yield f"The rows come in {found.n:,} groups, such as texts or duplicates, and each group counts once."
    if found.rows_left_out:
        yield (
            f"{found.rows_left_out:,} rows were left out: they trained the model or fitted a gate, or lack "
            "the hidden states that a gate reads."
        )
    if origin.unit == "token":
        yield (
            "This does not cover generation, where an early exit changes what later tokens see; haltwise "
            "calibrate-generation does."
        )


def worst_class(worst: Slice) -> str:
    kept = worst.accuracy or 0
    return f"{worst.label}, from {kept + worst.drop:.1%} to {kept:.1%} of its {worst.rows:,} rows"


def counted_exits(found: Outcome, origin: Provenance) -> str:
    """A phrase for the exits that lose something and, for the net drop, those that gain."""
    harm = "got fewer positions right" if found.by_position else "lost a right answer"
    harm = harm if _has_labels(found, origin) else "changed the answer"
    harm = _OF_TASKS[found.task_loss][1] if found.task_loss else harm
    credited = found.rescued_exits if found.test == "net drop" else 0
    gained = f" and did better in {credited:,}" if credited else ""
    return f"{harm} in {found.harmful_exits:,} of {found.rows:,} rows{gained}"


def promised(found: Outcome, reference: str | None, *, has_labels: bool) -> str:
    """The bound, as a clause about the policy."""
    if has_labels:
        bound = f"its accuracy is at most {points_of(found.max_drop)} below {reference}'s"
    elif found.task_loss:
        bound = _OF_TASKS[found.task_loss][2].format(reference=reference, limit=percent(found.max_drop))
    else:
        bound = f"at most {percent(found.max_drop)} of its answers differ from {reference}'s"
    if found.max_class_drop:
        most = points_of(found.max_class_drop) if has_labels else percent(found.max_class_drop)
        bound += f", and at most {most} in each class that these rows have"
    return bound


def percent(rate: float) -> str:
    return f"{100 * rate:g}%"


def points_of(rate: float) -> str:
    """A difference between two accuracies."""
    return f"{100 * rate:g} percentage point{'' if rate == 0.01 else 's'}"


def counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'' if count == 1 else 's'}"


def _has_labels(found: Outcome, origin: Provenance) -> bool:
    return found.labelled and not origin.labels_from


def _about_positions(kept: float, full: float, max_drop: float) -> str:
    figures = f"the policy gets {kept:.1%} right and full depth {full:.1%}"
    if full - kept > max_drop:
        return f"Warning: by position, {figures}. To bound that drop instead, use --by-position."
    return f"By position, {figures}."


def _claim(found: Calibration) -> Iterator[str | None]:
    origin = found.origin
    uses = f'the policy "{found.policy}" runs {found.depth:.2f} of {found.loops} {origin.step}s on average'
    promise = f"a drop of at most {percent(found.max_drop)} with {percent(found.confidence)} confidence"
    fallback = "full depth" if found.depth == found.loops else found.policy
    if found.method == "too few":
        yield (
            f"Too few {found.units} to certify an early exit, so the policy is {fallback}: {promise} "
            f"needs at least {found.examples_needed:,} {found.units}, and there are {found.n:,}."
        )
        yield found.obstacle or "Record more (a record without labels will do), or allow a larger max_drop."
        return
    if found.method == "mean depth":
        yield (
            f"Uncertified: {uses}, the best on validation data within a budget of "
            f"{found.mean_depth_budget:g}. It promises nothing about accuracy."
        )
    elif found.method == "uncertified":
        is_within = (found.drop or 0) <= found.max_drop + ROUNDING or not found.against
        choice = "the cheapest" if is_within else "the most accurate, since none is"
        yield (
            f"Uncertified: {uses}, {choice} within {percent(found.max_drop)} of {found.reference} on "
            "validation data. On new data, such a choice often loses more."
        )
    elif found.method == "drifted":
        yield f"Uncertified: not even {fallback} could be certified against {found.reference}, for {promise}."
        if origin.labels_from and origin.dtype != "int8" and not found.against and found.fixed_depth:
            yield "Training changed the model's answers; --heads-only, with a new --out, would keep them."
    elif found.p_value is None:
        yield (
            f"No {'earlier' if found.depth != found.loops else 'early'} exit that was tried could be "
            f"certified for {promise} on {found.n:,} {found.units} (a quarter of the record chose what to "
            f"try), so the policy is {fallback}."
        )
    else:
        bound = promised(found, found.reference, has_labels=_has_labels(found, origin))
        yield (
            f"Certified: {uses}. With {percent(found.confidence)} confidence, "
            f"{bound}, on new data drawn like the validation "
            f"data. On the validation rows that were set aside to test it, it {counted_exits(found, origin)} "
            f"(p = {found.p_value:.2g}). Stopping every row at the same depth needs "
            f"{counted(found.fixed_depth or 0, origin.step)} for that guarantee."
        )
    if found.spared_class:
        yield (
            f"A cheaper policy keeps that bound but falls hardest on the class {found.spared_class}, so it "
            "was passed over; --max-class-drop sets your own limit for each class."
        )
    yield found.obstacle
