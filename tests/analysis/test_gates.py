from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers.planted import planted, split

from haltwise import InputError, Policy, audit
from haltwise.analysis.calibrate import calibrate
from haltwise.analysis.compare import compare
from haltwise.analysis.diagnose import diagnose
from haltwise.analysis.fit_gate import fit_gate


@pytest.fixture(scope="module")
def records():
    """Only the hidden state tells when the answer is final."""
    return split(0, 1200, gate=None, width=8, telling=False)


@pytest.fixture(scope="module")
def gate(records):
    return fit_gate(records[0])


def sampled(record, rows):
    return replace(record, _columns={**record._columns, "hidden": record.hidden[rows], "hidden_rows": rows})


@pytest.mark.parametrize("kind", ["linear", "mlp"])
@pytest.mark.parametrize("objective", ["ponder", "marginal_utility"])
def test_a_gate_finds_what_the_hidden_state_shows(records, kind, objective):
    gate = fit_gate(records[0], kind=kind, objective=objective)
    found = compare(*records, gates=[gate], targets=(0.9,))
    frontier = found.frontiers[f"fitted_{kind}_{objective}"]
    assert frontier.depth_at[0] < 3.1 < found.frontiers["fixed"].depth_at[0]  # the oracle takes 2.5
    assert (frontier.validation_rows, frontier.test_rows) == (600, 1200)


def test_fitting_is_seeded_and_leaves_the_record_and_the_global_generator_alone(records, gate):
    state, hidden = torch.get_rng_state(), records[0].hidden.copy()
    with torch.inference_mode():
        assert fit_gate(records[0]) == gate
    assert fit_gate(records[0], seed=1) != gate
    assert torch.equal(torch.get_rng_state(), state)
    assert np.array_equal(records[0].hidden, hidden)


def test_a_gate_is_never_tuned_or_judged_on_rows_that_fitted_it(records, gate, tmp_path):
    val, test = records
    Policy(gate, 0.5).save(tmp_path / "policy.json")
    for fitted in (gate, Policy.load(tmp_path / "policy.json").readout):
        with pytest.raises(InputError, match="fitted on 600 "):
            compare(test, val, gates=[fitted])
        assert calibrate(val, gates=[fitted]).calibration["rows_left_out"] == 600
    with pytest.raises(InputError, match="would judge it"):
        audit(Policy(gate, 0.5), val.take(slice(100, 200)))
    with pytest.raises(InputError, match="would judge it"):
        diagnose(test, val, readout=gate)
    greedy = fit_gate(val, share=1)
    with pytest.raises(InputError, match=r"no rows.*tune"):
        calibrate(val, gates=[greedy])
    assert calibrate(test, gates=[greedy], max_drop=0.02).readout == greedy


def test_rows_of_one_group_stay_on_one_side(records):
    val = replace(records[0], _columns={**records[0]._columns, "groups": np.arange(1200) // 400})
    assert (
        compare(val, records[1], gates=[fit_gate(val)]).frontiers["fitted_linear_ponder"].validation_rows
        == 400
    )


def test_hidden_states_may_be_a_sample(records):
    val, test = (sampled(record, np.arange(0, 1200, 2)) for record in records)
    found = compare(val, test, gates=[fit_gate(val)])
    frontier = found.frontiers["fitted_linear_ponder"]
    assert (frontier.validation_rows, frontier.test_rows, found.test_rows) == (300, 600, 1200)
    diagnosis = diagnose(val, test)
    assert (diagnosis.bottleneck, diagnosis.test_rows) == ("readout", 600)
    assert diagnosis.best.readout.startswith("fitted")
    assert "600 of 1,200" in str(diagnosis)


def test_what_cannot_be_fitted_is_refused(records, gate):
    with pytest.raises(InputError, match="hidden states"):
        fit_gate(planted(0, 20))
    with pytest.raises(InputError, match="did you mean 'marginal_utility'"):
        fit_gate(records[0], objective="marginal-utility")
    with pytest.raises(InputError, match="another readout"):
        fit_gate(records[0], name="margin")
    with pytest.raises(InputError, match="different names"):
        compare(*records, gates=[gate, gate])
    with pytest.raises(InputError, match="width 8, not 3"):
        Policy(gate, 0.5).depths(planted(5, 20, width=3))
