"""A certificate for generated text, as in CALM (Schuster et al., 2022), by Learn then Test.

A record cannot say what exits do to generation, since one changed token changes all that follow. So a record
of some prompts' continuations only plans a chain of thresholds. Each is then really run on other prompts,
safest first, until one fails its test. The unit is the prompt.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from haltwise.analysis.frontiers import at_exit, grid
from haltwise.analysis.risk import Tested, cheapest_to_pass, p_value, with_heads
from haltwise.analysis.statement import percent
from haltwise.core.certificate import GenerationCertificate, TextDifference
from haltwise.core.policy import Policy, certified_by
from haltwise.core.readouts import Readout
from haltwise.core.trajectories import Trajectories

TRIALS = 6  # about this many thresholds are run before the one that the plan expects to be the last to pass


class TextBound(NamedTuple):
    """The mean difference from full depth that is allowed, and how sure the certificate must be."""

    difference: TextDifference
    limit: float
    confidence: float


class Trial(NamedTuple):
    """What a policy did in generation."""

    differences: NDArray[np.float64]  # from 0 to 1, for each prompt
    depths: NDArray[np.int64]  # of all the tokens that could have exited


def token_f1(first: Sequence[int], second: Sequence[int]) -> float:
    """The harmonic mean of the fractions of each sequence's tokens that the other has too, in any order."""
    return 2 * (Counter(first) & Counter(second)).total() / (len(first) + len(second))


def plan_chain(
    record: Trajectories, readouts: Sequence[Readout], bound: TextBound, prompts: int
) -> list[Policy]:
    """Thresholds, strictest first, of the readout that is expected to save most within the bound.

    `record` has the tokens that full depth wrote for some prompts, with each prompt's in order, as a group.
    """
    _, first, of_row, counts = np.unique(
        record.groups, return_index=True, return_inverse=True, return_counts=True
    )
    # A changed token is taken to change all that follow it.
    spoilt = 1 - (np.arange(len(record)) - first[of_row]) / counts[of_row]
    harm = ~record.agrees * (spoilt[:, None] if bound.difference == "f1" else 1.0)

    def expected_difference(policy: Policy) -> float:
        worst = np.zeros(len(counts))
        np.maximum.at(worst, of_row, at_exit(harm, policy.depths(record)))
        return worst.sum() / prompts

    chains = []
    for readout in readouts:
        policies = [Policy(readout, float(threshold)) for threshold in grid(record, readout)]
        within = int(np.cumprod([expected_difference(each) <= bound.limit for each in policies]).sum())
        if policies and readout.first_loop < record.loops:
            likely = policies[max(within - 1, 0)]
            cost = with_heads(likely, float(likely.depths(record).mean()), record.origin.logits_cost)
            step = max(within // TRIALS, 1)
            chains.append(((not within, cost), policies[step - 1 :: step]))
    return min(chains, key=lambda chain: chain[0], default=(None, []))[1]


def certify(
    chain: Sequence[Policy],
    run: Callable[[Policy], Trial],
    bound: TextBound,
    full_depth: GenerationCertificate,
    logits_cost: float,
) -> Policy:
    """The cheapest policy before the first that fails, or full depth if none of those is cheaper."""

    def test(policy: Policy) -> Tested:
        differences, depths = run(policy)
        mean = float(differences.mean())
        p = p_value(mean, len(differences), bound.limit, grouped=bound.difference == "f1")
        return Tested(policy, p, mean, float(depths.mean()) if len(depths) else full_depth.depth)

    policy = Policy.fixed(int(full_depth.depth))
    found = full_depth
    if best := cheapest_to_pass(chain, test, bound.confidence, full_depth.depth, logits_cost):
        policy = best.policy
        found = replace(
            found, policy=str(policy), depth=best.work, mean_difference=best.loss, p_value=best.p_value
        )
    return certified_by(policy, replace(found, statement=_statement(found)))


def _statement(found: GenerationCertificate) -> str:
    limit = found.max_difference
    seen = found.mean_difference
    promise = f"at most {percent(limit)} of continuations differ from full depth's"
    measured = f"{round(seen * found.n):,} of the {found.n:,} prompts that tested it gave another text"
    if found.difference == "f1":
        promise = f"the mean token F1 against full depth's continuations is at least {1 - limit:g}"
        measured = f"On the {found.n:,} prompts that tested it, the F1 was {1 - seen:.3f}"
    if found.p_value is None:
        return (
            f"The policy is full depth. On {found.n:,} prompts, no threshold that saves work could be "
            f"certified so that {promise}. Give more prompts, allow a larger difference, or use lossless "
            f"mode."
        )
    return (
        f"Certified: {found.policy} gives tokens a mean depth of {found.depth:.2f} of {found.loops}. "
        f"With {percent(found.confidence)} confidence, {promise}, for new prompts like these and "
        f"{found.generation['max_new_tokens']:,} new tokens at most. {measured} (p = {found.p_value:.2g}). "
        "A prompt that repeats counts once, so the bound is on different prompts, not on a log's traffic."
    )
