"""The timing of generation, under a fake clock that only the network's own calls advance.

Every test generates 5 tokens from one prompt with a model of 4 loops. A loop takes 1 second, the head 2
and the gate 0.5. At full depth the prompt and each of the 4 decoding steps take 6 seconds, 30 in all.
"""

from collections import Counter
from dataclasses import asdict

import pytest
from helpers.tiny_lm import write_checkpoint

import haltwise as hw
from haltwise.inference.generation.measure import as_timing
from haltwise.models.lm.ouro import Ouro

SECONDS = {"loop": 1.0, "head": 2.0, "gate": 0.5}
FIRST_LOOP = hw.Policy("gate", 1e-9)  # every token consults the gate once, and exits


class Clock:
    def __init__(self):
        self.now, self.calls = 0.0, Counter()
        self.delays = {}  # extra seconds, by the method's name and the number of its call

    def charging(self, name):
        method = getattr(Ouro, name)

        def charged(*arguments):
            self.calls[name] += 1
            self.now += SECONDS[name] + self.delays.get((name, self.calls[name]), 0)
            return method(*arguments)

        return charged


@pytest.fixture
def clock(monkeypatch):
    fake = Clock()
    monkeypatch.setattr("time.perf_counter", lambda: fake.now)
    for name in SECONDS:
        monkeypatch.setattr(Ouro, name, fake.charging(name))
    return fake


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    model = hw.load(write_checkpoint(tmp_path_factory.mktemp("ouro"), "ouro"), device="cpu")
    return lambda policy, **options: model.bench_generation(
        ["Once"], policy=policy, max_new_tokens=5, repeats=3, **options
    )


def assert_fields(timing, **expected):
    assert {name: asdict(timing)[name] for name in expected} == pytest.approx(expected)


def test_each_side_is_charged_its_own_time(clock, bench):
    # The policy takes 6 + 4 · 3.5 = 20 seconds. Without the gate it would take 18.
    assert_fields(
        bench(FIRST_LOOP),
        speedup=30 / 20,
        full_tokens_per_second=5 / 30,
        policy_tokens_per_second=5 / 20,
        loop_seconds=4,  # one loop in each decoding step; the prompt's loops are part of the fixed time
        fixed_seconds=6 + 4 * 2,
        ceiling=30 / 18,
        realised_saving=(30 - 20) / (30 - 18),
        mean_depth=8 / 5,
        tokens=5,
    )


def test_the_warm_up_is_left_out_and_one_slow_repeat_only_widens_the_range(clock, bench):
    # A run of the policy calls the gate 4 times, and the first run is the warm-up.
    clock.delays = {("gate", 1): 1000, ("gate", 9): 10}
    timing = bench(FIRST_LOOP)
    assert timing.speedup == pytest.approx(30 / 20)
    assert timing.speedup_range == pytest.approx((30 / 30, 30 / 20))


def test_a_policy_that_never_exits_is_slower_than_full_depth(clock, bench):
    assert_fields(bench(hw.Policy("gate", 1.0)), speedup=30 / 36, ceiling=1, realised_saving=None)


def test_speculative_decoding_is_timed_against_plain_decoding(clock, bench):
    # Drafts made at full depth are all accepted: the prompt, 3 drafts and 1 verification take 6 each.
    assert_fields(bench(hw.Policy.fixed(4), lossless=True), speedup=1, acceptance_rate=1, ceiling=None)
    poor = bench(hw.Policy.fixed(1), lossless=True)
    assert poor.full_tokens_per_second == pytest.approx(5 / 30)
    assert poor.loop_seconds == pytest.approx(4)  # a speculative baseline would take only 3 plain steps


def test_as_timing_counts_tokens_as_rows(clock, bench):
    assert_fields(
        as_timing(bench(FIRST_LOOP)), full_seconds=30, policy_seconds=20, rows=5, token_weighted_depth=8 / 5
    )
