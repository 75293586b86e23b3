"""`haltwise.calibrate_positions`, which certifies a threshold for each position by really running it.

A frozen position changes what the others see, so no record says what a threshold will do. Thresholds are run
on the same rows, safest first, until one fails its test (Learn then Test).
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from scipy.special import expit

from haltwise.analysis.calibrate import SELECTION_FRACTION
from haltwise.analysis.frontiers import grid, work_at
from haltwise.analysis.losses import Losses
from haltwise.analysis.metrics import BY_POSITION, choose_metric
from haltwise.analysis.options import CONFIDENCE, MAX_DROP, Guarantee
from haltwise.analysis.risk import Tested, cheapest_to_pass, fewest_units, unplanned_p_value
from haltwise.analysis.statement import percent
from haltwise.analysis.statistics import Groups
from haltwise.core.certificate import PositionCertificate
from haltwise.core.policy import Policy, certified_by
from haltwise.core.positions import check_freezes
from haltwise.core.protocols import LoopedModel
from haltwise.core.readouts import READOUTS, Readout, find
from haltwise.core.trajectories import rows_fingerprint, untrained_rows
from haltwise.inference.engine import LivePolicy, run
from haltwise.inference.exits import Exits
from haltwise.inference.language import LanguageModel
from haltwise.inference.model import Model, runner_of
from haltwise.inference.runner import Runner
from haltwise.tasks.base import Dataset
from haltwise.utils.errors import InputError
from haltwise.utils.progress import progress

PROBABILITIES = expit(np.arange(9, -2.5, -0.5))  # from 0.9999 to 0.1


def calibrate_positions(
    model: Model | LoopedModel,
    inputs: Any,
    labels: ArrayLike | None = None,
    *,
    max_drop: float = MAX_DROP,
    confidence: float = CONFIDENCE,
    by_position: bool | None = None,
    readout: str | Readout = "top1",
    mask: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    batch_size: int | None = None,
) -> Policy:
    """The cheapest policy for each position that is certified to lose at most `max_drop` against full depth.

    The model needs `freeze_positions`. A row is right if all of its positions are; with `by_position`, it
    scores the fraction that are. Without labels, full depth's answers count as right.
    """
    if isinstance(model, LanguageModel):
        raise InputError("a language model's tokens stop apart in generation; use calibrate_generation")
    limits = Guarantee.parse({"max_drop": max_drop, "confidence": confidence})
    runner = runner_of(model if isinstance(model, Model) else Model(model))
    check_freezes(runner.backend.module)
    signal = find(readout) if isinstance(readout, str) else readout
    data = runner.inputs.from_program(Dataset(inputs=inputs, mask=mask, groups=groups), labels, None)
    own = [] if signal.name in READOUTS else [signal]
    return certify_positions(RealRuns(runner, data, by_position, batch_size, own), signal, limits)


class RealRun(NamedTuple):
    scores: NDArray[np.float64]  # [N]
    exits: Exits


class RealRuns:
    """A model and some held-out rows, on which policies are run and scored. It first records full depth."""

    def __init__(
        self,
        runner: Runner,
        data: Dataset,
        by_position: bool | None,
        batch_size: int | None,
        readouts: list[Readout] | None = None,
    ) -> None:
        recording = runner.recording(data, readouts or (), batch_size, hidden_bytes=0)
        recording.recorder.kept = ("work",)  # a text's logits would fill the memory
        record = recording.run()
        if record.predictions.ndim < 3:
            raise InputError("for positions to stop apart, the model's logits must be [N, P, C]")
        self.runner = runner
        self.losses = Losses.of(record, choose_metric(record, by_position)).held_out()
        # In use nothing says which positions count, so a run must not stop sooner for knowing that.
        self.data = replace(data.take(untrained_rows(record)), mask=None)
        self.batches = runner.inputs.batches(self.data, batch_size)

    def run(self, policy: LivePolicy, module: LoopedModel | None = None) -> RealRun:
        """`module` is a variant of the model, to be run in its place."""
        with torch.random.fork_rng([self.runner.device] if self.runner.device.type == "cuda" else []):
            torch.manual_seed(0)
            exits = run(module or self.runner.backend.module, self.batches, policy)
        right = self.losses.right_answers
        answers = np.pad(exits.answers, ((0, 0), (0, right.shape[1] - exits.answers.shape[1])))
        scores = self.losses.metric.score(answers[:, None], right, self.losses.record)[:, 0]
        return RealRun(scores.astype(np.float64), exits)

    def mean_work(self, work: NDArray) -> float:
        """A token's, given each row's."""
        return float(np.average(work, weights=self.losses.record.tokens))


def certify_positions(runs: RealRuns, readout: Readout, limits: Guarantee) -> Policy:
    thresholds, tested = _chain(runs.losses, readout)
    losses = runs.losses.take(tested)
    loops = runs.runner.loops
    groups = Groups(losses.record.groups)
    full = runs.mean_work(work_at(runs.losses.record, np.full(len(tested), loops)))
    with progress("trying thresholds", len(thresholds)) as advance:

        def test(policy: Policy) -> Tested:
            scores, exits = runs.run(runs.runner.resolve(policy))
            drop = losses.reference_scores - scores[tested]
            advance(1)
            p_value = unplanned_p_value(drop, limits.max_drop, losses)
            return Tested(policy, p_value, float(groups.means(drop).mean()), runs.mean_work(exits.work))

        chain = (Policy(readout, float(threshold), per_position=True) for threshold in thresholds)
        best = cheapest_to_pass(chain, test, limits.confidence, full, losses.record.origin.logits_cost)
    policy = best.policy if best else Policy.fixed(loops)
    found = PositionCertificate(
        method="positions",
        certified=True,
        policy=str(policy),
        origin=losses.record.origin,
        loops=loops,
        reference="full depth",
        rows_fingerprint=rows_fingerprint(losses.record),
        max_drop=limits.max_drop,
        confidence=limits.confidence,
        by_position=losses.metric is BY_POSITION,
        labelled=losses.has_labels,
        n=len(groups),
        work=best.work if best else full,
        drop=best.loss if best else 0.0,
        p_value=best.p_value if best else None,
    )
    return certified_by(policy, replace(found, statement=_statement(found)))


def _chain(losses: Losses, readout: Readout) -> tuple[NDArray, NDArray[np.bool_]]:
    """The thresholds, safest first, and the rows that may test them: those that did not choose them."""
    if readout.is_probability and readout.stops == "above":
        return PROBABILITIES, np.ones(len(losses), bool)
    selected = Groups(losses.record.groups).sample(SELECTION_FRACTION, 0)
    if selected.all():
        raise InputError(f"choosing thresholds for {readout.name} and testing them needs more than one row")
    thresholds = grid(losses.take(selected).record, readout)
    return thresholds[:: len(thresholds) // len(PROBABILITIES) + 1], ~selected


def _statement(found: PositionCertificate) -> str:
    units = "positions" if found.by_position else "rows"
    promise = f"at most {percent(found.max_drop)} of {units} get another answer than at full depth"
    if found.labelled:
        promise = f"the share of {units} that are right falls by at most {percent(found.max_drop)}"
    if found.p_value is None:
        needed = fewest_units(found.max_drop, (1 - found.confidence) / 2)
        fix = f"Give at least {needed:,} rows" if found.n < needed else "Train it with per_position=True"
        return (
            f"The policy is full depth. On {found.n:,} rows, no threshold that saves work could be "
            f"certified so that {promise}. {fix}, or allow a larger drop."
        )
    return (
        f'Certified: the policy "{found.policy}" does {found.work:.2f} of {found.loops} loops\' work on '
        f"average. With {percent(found.confidence)} confidence, {promise}, on new data drawn like these "
        f"rows. Run on {found.n:,} of them, it lost {found.drop:z.2%} (p = {found.p_value:.2g})."
    )
