"""The result of a diagnosis, and the sentences that state it: the verdict, the findings and the advice."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from haltwise.analysis.evidence import Baselines, Evidence
from haltwise.analysis.frontiers import TOLERANCE, WORTHWHILE
from haltwise.analysis.probe import Probe
from haltwise.analysis.statement import ABOUT_POSITIONS, percent
from haltwise.analysis.statistics import Interval
from haltwise.core.certificate import Calibration
from haltwise.core.record_format import Provenance
from haltwise.utils.result import Result, data_frame, optional, single_values

Bottleneck = Literal["trajectory", "readout", "both", "none", "inconclusive"]

NEAR_CHANCE = 0.2  # of the way from the majority rate to the best depth's accuracy
OVERTHINKING = 0.02
MISCALIBRATED = 0.1
SAME_DEPTH = 0.05  # loops


@dataclass(frozen=True)
class Gap(Interval):
    """A shortfall in test accuracy, with its paired 95% interval and where that lies from the tolerance."""

    status: Literal["present", "absent", "unsettled"]


@dataclass(frozen=True)
class TunedResult(Result):
    """A readout tuned to the budget on validation data, and measured on test data."""

    readout: str
    policies: tuple[str, ...]  # the one or two neighbouring points that are mixed
    shares: tuple[float, ...]
    accuracy: float
    depth: float


@dataclass(frozen=True, repr=False, kw_only=True)
class Verdict(Result):
    """The two gaps and what follows from them: a diagnosis without its evidence."""

    bottleneck: Bottleneck
    readout_gap: Gap  # best minus examined
    trajectory_gap: Gap | None  # the target, or else the reference's best, minus this record's best
    examined: TunedResult
    best: TunedResult  # of all readouts and refitted gates, chosen on validation data
    reference: TunedResult | None  # the reference's best
    target: float | None
    budget: float  # a mean depth
    tolerance: float
    loops: int
    test_rows: int  # fewer than the record has, if a refitted gate wins and hidden states are a sample
    refitted_gates: tuple[str, ...]
    verdict: str = ""
    findings: tuple[str, ...] = ()
    next_steps: tuple[str, ...] = ()
    cannot_stop: bool = False  # no rule saves a tenth of the loops and keeps the best fixed depth's accuracy
    over_budget: bool = False  # no threshold brings the examined readout down to the budget
    probe: Probe | None = optional()
    by_position: bool | None = optional()  # whether an accuracy is the fraction of positions that are right
    nulls: tuple[Baselines, ...] = ()  # for the examined readout and the best one
    warning: str | None = optional()  # the one of the findings that must always be shown
    against: str | None = None  # in a study, the run that its trajectory was held to

    @property
    def roles(self) -> dict[str, TunedResult]:
        tuned = {"examined": self.examined, "best": self.best, "reference": self.reference}
        return {role: each for role, each in tuned.items() if each}

    def to_pandas(self) -> Any:
        """A DataFrame with a row for the examined readout, the best one and the reference's best."""
        return data_frame([{"role": role, **single_values(t.to_json())} for role, t in self.roles.items()])


@dataclass(frozen=True, repr=False, kw_only=True)
class Diagnosis(Verdict):
    """Whether the readout or the trajectory is at fault, with the evidence and what to try next."""

    evidence: Evidence  # of the test record

    def __repr__(self) -> str:
        return f"<Diagnosis: bottleneck {self.bottleneck!r} at a mean depth of {self.budget:.2f}>"


@dataclass
class Narrator:
    """Puts a diagnosis into words. Its advice on a policy comes from `certificate`, and so agrees with it."""

    found: Diagnosis
    origin: Provenance
    certificate: Calibration | None
    depth_for_target: float  # the least mean depth that meets it on validation data, or inf
    class_shift: str | None

    def __post_init__(self) -> None:
        self.step = self.origin.step
        self.measure = "agreement" if self.origin.labels_from else "accuracy"
        self.evidence = self.found.evidence
        self.accuracy = self.evidence.forced_exits.accuracy
        self.peak = len(self.accuracy) - int(np.argmax(self.accuracy[::-1]))
        self.is_at_chance = max(self.accuracy) <= self.evidence.majority_rate + self.found.tolerance
        self.unread = self.found.probe.unread if self.found.probe else ()
        self.blind = self._loops_near_chance()

    def told(self) -> Diagnosis:
        """The diagnosis with its sentences."""
        return replace(
            self.found,
            verdict=" ".join(self._verdict()),
            findings=tuple(self._findings()),
            next_steps=tuple(self._next_steps()),
            warning=self._warning,
        )

    @property
    def _warning(self) -> str | None:
        return self.class_shift and f"Warning: {self.class_shift}."

    def _verdict(self) -> Iterator[str]:
        found = self.found
        step = self.step
        examined = found.examined
        best = found.best
        gap = found.trajectory_gap
        if found.cannot_stop:
            early = self.accuracy[: max(int(WORTHWHILE * found.loops), 1)]
            yield (
                f"No early exit keeps the {self.measure}: no rule saves a tenth of the {step}s and stays "
                f"within {percent(found.tolerance)} of the best fixed depth. Exits up to {step} "
                f"{len(early)} score at most {max(early):.1%}, against {max(self.accuracy):.1%} at {step} "
                f"{self.peak}."
            )
        elif self.is_at_chance:
            yield f"This model has no {self.measure} for an early exit to keep."
        yield {
            "readout": "The readout is the bottleneck.",
            "trajectory": "The trajectory is the bottleneck.",
            "both": "Both the readout and the trajectory fall short.",
            "none": "There is no bottleneck."
            if gap and not self.is_at_chance
            else "The readout is not a bottleneck.",
            "inconclusive": "Inconclusive: there is too little independent test data to settle the question.",
        }[found.bottleneck]
        budget = f"a mean depth of {found.budget:.2f} of {found.loops} {step}s"
        rival = f"the best rule on validation data, {self._best}, reaches {best.accuracy:.1%}"
        if found.over_budget:
            is_gap = found.readout_gap.status == "present"
            yield (
                f"No threshold brings {_spoken(examined)} down to {budget}: it runs {examined.depth:.2f} for "
                f"{examined.accuracy:.1%}. Within that budget, {rival}, "
                + ("so the readout gap is present." if is_gap else "so no other rule can replace it.")
            )
        else:
            rival = "no other rule did better on validation data" if best == examined else rival
            runs = f" in {examined.depth:.2f} {step}s" if examined.depth < WORTHWHILE * found.budget else ""
            yield (
                f"Within {budget}, {_spoken(examined)} reaches {examined.accuracy:.1%}{runs}, and {rival}: "
                f"{_gap_phrase('readout', found.readout_gap)}."
            )
        if gap and found.cannot_stop and gap.status != "present":
            yield f"Running nearly every {step}, it is not clearly short of what you asked for."
        elif gap and found.target is not None:
            yield f"The target is {found.target:.1%}: {_gap_phrase('trajectory', gap)}."
        elif gap and (reference := found.reference):
            yield (
                f"The reference reaches {reference.accuracy:.1%} with {_spoken(reference)}: "
                f"{_gap_phrase('trajectory', gap)}."
            )
        elif not found.cannot_stop:
            yield "The trajectory is not judged, since no target or reference model was given."
        if found.by_position:
            yield ABOUT_POSITIONS

    def _findings(self) -> Iterator[str]:
        yield from self._about_the_trajectory()
        yield from self._about_the_readouts()
        found = self.found
        if self._warning:
            yield self._warning
        if not found.refitted_gates:
            yield (
                "No gates or probes were fitted, so a better readout may exist. Fitting them needs hidden "
                "states in both records, and must not be switched off."
            )
        if found.test_rows < self.evidence.rows:
            yield (
                f"The gaps use the {found.test_rows:,} of {self.evidence.rows:,} test rows that keep hidden "
                "states."
            )

    def _about_the_trajectory(self) -> Iterator[str]:
        evidence = self.evidence
        accuracy = self.accuracy
        step = self.step
        probe = self.found.probe
        exits = evidence.forced_exits
        yield (
            f"Forced exits go from {accuracy[0]:.1%} at {step} 1 to {accuracy[-1]:.1%} at {step} "
            f"{len(accuracy)}. Answers are final after {evidence.oracles.settled.depth:.2f} {step}s on "
            "average, which only an oracle could know."
        )
        if other := exits.whole_accuracy if self.found.by_position else exits.position_accuracy:
            measure = (
                "Counting only rows that are entirely right" if self.found.by_position else "By position"
            )
            yield f"{measure}, they go from {other[0]:.1%} to {other[-1]:.1%}."
        if self.is_at_chance:
            yield f"No depth is better than always giving the commonest label ({evidence.majority_rate:.1%})."
        if self.blind:
            yield (
                f"Exits up to {step} {self.blind} are near chance (at most "
                f"{max(accuracy[: self.blind]):.1%}). That is usual where only the last exit was trained."
            )
        if probe and self.unread:
            at = max(self.unread, key=lambda loop: probe.accuracy[loop - 1] - probe.head_accuracy[loop - 1])
            yield (
                f"The answer is there earlier than the head can read it: at {step} {at}, the head scores "
                f"{probe.head_accuracy[at - 1]:.1%}, and a linear probe of the hidden state "
                f"{probe.accuracy[at - 1]:.1%}."
            )
        elif probe and probe.is_able and (self.blind or self.found.cannot_stop):
            yield (
                f"The answer is absent from the early {step}s, not just unread: a linear probe of their "
                "hidden states does not clearly beat the head."
            )
        if evidence.overthinking >= OVERTHINKING and (self._overthinks or not self.blind):
            answers = "positions" if self.found.by_position else "rows"
            yield (
                f"Overthinking: {evidence.overthinking:.1%} of {answers} are right at some {step} and wrong "
                "at the last. "
                + (
                    f"{self.measure.capitalize()} peaks at {step} {self.peak}, at {max(accuracy):.1%}."
                    if self._overthinks
                    else f"No earlier {step} is clearly better, so these may be lucky guesses."
                )
            )

    def _about_the_readouts(self) -> Iterator[str]:
        evidence = self.evidence
        step = self.step
        if (gate := evidence.gate) and gate.collapsed_at:
            yield (
                f"The gate has collapsed: {step} {gate.collapsed_at} has {max(gate.exit_mass):.1%} of its "
                "mass."
            )
        elif gate and gate.depth_spread < SAME_DEPTH:
            yield f"The gate hardly heeds its input: it expects about {gate.depth:.2f} {step}s for every row."
        if orders := {name: value for name, value in evidence.ordering.items() if value is not None}:
            top = max(orders, key=orders.__getitem__)
            also = f"; the gate has {orders['gate']:+.2f}" if "gate" in orders and top != "gate" else ""
            yield f"Of the signals, {top} follows difficulty best (Spearman {orders[top]:+.2f}){also}."
        errors = evidence.forced_exits.calibration_error
        error = max(errors)
        if error >= MISCALIBRATED:
            yield (
                f"Confidence is off by {100 * error:.0f} points on average at {step} "
                f"{errors.index(error) + 1}, so a threshold there does not mean the {self.measure} that it "
                "suggests."
            )
        for null in () if self.found.cannot_stop else evidence.nulls:
            if null.policy != "fixed" and 1 + SAME_DEPTH < null.depth < self.found.loops - SAME_DEPTH:
                earned = min(null.over_mixed.low, null.over_shuffled.low) > 0
                yield (
                    f"At a mean depth of {null.depth:.2f}, {null.policy} "
                    f"{'beats' if earned else 'does not clearly beat'} both null baselines: "
                    f"{null.accuracy:.1%} against {null.mixed:.1%} for mixed fixed depths and "
                    f"{null.shuffled:.1%} for its own depths shuffled."
                )

    def _next_steps(self) -> Iterator[str]:
        found = self.found
        step = self.step
        gap = self.found.trajectory_gap
        if self.is_at_chance and not self.unread:
            yield (
                "Improve the model before choosing a policy: check its labels and prompts, or train it more."
            )
            return
        is_short = gap is not None and gap.status == "present"
        if gap and is_short:
            goal = found.best.accuracy + gap.value
            reach = max(*self.accuracy, found.best.accuracy)
            if reach < goal - found.tolerance or found.budget >= self.peak:
                yield (
                    f"Improve the model: at best it reaches {reach:.1%} of the {goal:.1%} wanted. Try more "
                    "training or more capacity."
                )
            else:
                yield (
                    f"Allow more {step}s, since {step} {self.peak} reaches {reach:.1%}; or train for "
                    "earlier answers."
                )
        if self.unread:
            yield (
                f"Train a head for each exit, and leave the backbone as it is. {self._cure(heads_only=True)}"
            )
        elif is_short or found.cannot_stop or self.blind:
            joint = (
                ", since a gate that is trained jointly also decides which depths learn"
                if self.evidence.gate
                else ""
            )
            yield (
                f"To exit earlier, train with a loss at every exit under a fixed prior{joint}. "
                f"{self._cure(heads_only=False)}"
            )
        yield from self._about_the_policy()
        if not found.cannot_stop and any(
            each and each.status == "unsettled" for each in (found.readout_gap, gap)
        ):
            yield (
                "Record more test examples: these are too few to settle it. Four times as many halve an "
                "interval."
            )
        if gap is None and not found.cannot_stop:
            yield "To judge the trajectory too, give haltwise diagnose a --target or a --reference."

    def _about_the_policy(self) -> Iterator[str]:
        found = self.found
        examined = self.found.examined
        best = self.found.best
        if found.readout_gap.status == "present":
            yield (
                f"Do not rely on {_spoken(examined)}{' alone' if best.readout == examined.readout else ''}: "
                f"{self._best} does better with no retraining."
            )
            if best.readout in found.refitted_gates:
                yield (
                    "To certify a refitted gate, give calibrate the option --fit-gates, or gates= in Python."
                )
        elif found.bottleneck == "none" and not found.over_budget:
            likeliest = examined.policies[int(np.argmax(examined.shares))]
            yield (
                f"Keep {_spoken(examined)} if you like: no rule is clearly better at this depth than "
                f"{likeliest}."
            )
        yield from self._about_the_certificate()
        if self.depth_for_target < WORTHWHILE * found.budget:
            yield (
                f"Your target needs a mean depth of only {self.depth_for_target:.2f} on validation data; "
                "haltwise calibrate --mean-depth gives such a policy, uncertified."
            )

    def _about_the_certificate(self) -> Iterator[str]:
        found = self.found
        certificate = self.certificate
        step = self.step
        if certificate and certificate.better_depth:
            yield (
                f"Calibrate again with --against best: the policy, {certificate.policy}, is held only to "
                f"the last {step}, which is less accurate than {step} {certificate.better_depth}."
            )
        elif certificate and certificate.certified and certificate.depth <= WORTHWHILE * found.loops:
            command = "haltwise calibrate"
            if certificate.against == "best":
                command += " --against best"
            if certificate.max_drop != TOLERANCE:
                command += f" --max-drop {certificate.max_drop:g}"
            yield (
                f"For a guarantee, stop with {certificate.policy}, which {command} certifies for a drop of "
                f"at most {percent(certificate.max_drop)}. It runs {certificate.depth:.2f} {step}s on "
                "average."
            )
        elif found.cannot_stop:
            yield (
                f"Until then, keeping its best {self.measure} takes nearly every {step}. More data would not "
                "change that."
            )
        elif certificate:
            needed = f"A certificate needs {certificate.examples_needed:,} validation {certificate.units}."
            reasons = filter(
                None, [needed if certificate.method == "too few" else None, certificate.obstacle]
            )
            yield (
                f"No policy that saves a tenth of the {step}s is certified for a drop of at most "
                f"{percent(certificate.max_drop)}. {' '.join(reasons)}"
            ).strip()
        else:
            yield "Certify a policy with haltwise calibrate."

    def _cure(self, *, heads_only: bool) -> str:
        if self.origin.unit in ("question", "token"):
            lenses = (
                "For a Llama-style model, haltwise finetune MODEL --task TEXT --heads-only trains its exits."
            )
            ouro = "For a model in Ouro's format, haltwise study text --set start=MODEL does that."
            return lenses if heads_only else f"{ouro} {lenses}"
        command = f"haltwise finetune MODEL --task TRAIN{' --heads-only' if heads_only else ''}"
        in_a_study = (
            "" if heads_only else "; in a study, --set objective.kind=fixed; for your own model, hw.train"
        )
        return f"For an encoder such as BERT, the command is {command}{in_a_study}."

    @property
    def _best(self) -> str:
        best = self.found.best
        is_capped = best.readout == self.found.examined.readout and best != self.found.examined
        return f"{_spoken(best)} with a depth cap" if is_capped and best.readout != "fixed" else _spoken(best)

    @property
    def _overthinks(self) -> bool:
        noise = 1 / np.sqrt(self.evidence.rows)  # at most two standard errors of an accuracy
        return max(self.accuracy) > self.accuracy[-1] + max(self.found.tolerance, noise)

    def _loops_near_chance(self) -> int:
        """How many loops from the first are near chance, if that is a third of them or more."""
        accuracy = np.array(self.accuracy)
        chance = self.evidence.majority_rate
        count = int(np.argmax(accuracy > chance + NEAR_CHANCE * (accuracy.max() - chance)))
        return count if accuracy.max() > chance + 0.05 and 3 * count >= len(accuracy) else 0


def _spoken(tuned: TunedResult) -> str:
    return {"fixed": "fixed depth", "gate": "the gate"}.get(tuned.readout, tuned.readout)


def _gap_phrase(name: str, gap: Gap) -> str:
    value, low, high = (f"{100 * number:.1f}" for number in (gap.value, gap.low, gap.high))
    return f"the {name} gap is {gap.status} ({value} points, 95% interval {low} to {high})"
