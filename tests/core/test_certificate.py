"""The one check of a certificate against a use."""

import json
from dataclasses import fields, replace

import numpy as np
import pytest
from helpers.planted import gradual, gradual_arrays
from hypothesis import given
from hypothesis import strategies as st

import haltwise as hw
from haltwise.core.certificate import Certificate
from haltwise.core.coverage import check_certificate
from haltwise.core.record_format import Provenance
from haltwise.core.scope import Scope

ORIGIN = Provenance(
    model="m", weights="w", tokenizer="t", unit="question", prompt={"shots": 1}, normalisation="none"
)
CERTIFICATE = Certificate(
    certified=True,
    statement="Certified: it holds.",
    origin=ORIGIN,
    loops=4,
    dtype="float32",
    reference_fingerprint="r",
    loss="accuracy",
    rows_fingerprint="x",
)
OTHER = {"loops": 3, "prompt": {"shots": 0}, "formatted": False, "decoding": {"max_new_tokens": 8}}
ANOTHER_MODEL_OR_TASK = {
    "model",
    "weights",
    "tokenizer",
    "loops",
    "unit",
    "normalisation",
    "reference",
    "loss",
}
NAMES = [each.name for each in fields(Scope)]


def test_a_certificate_names_all_of_a_scope_and_covers_it():
    assert None not in vars(CERTIFICATE.scope).values()
    assert check_certificate(CERTIFICATE, CERTIFICATE.scope) is CERTIFICATE


@pytest.mark.parametrize("name", NAMES)
@given(more=st.sets(st.sampled_from(NAMES), max_size=2))
def test_any_change_is_refused_or_loses_the_word(name, more):
    changed = {name, *more}
    use = replace(CERTIFICATE.scope, **{each: OTHER.get(each, "other") for each in changed})
    forced = check_certificate(CERTIFICATE, use, force=True)
    assert not forced.certified and "Certified" not in forced.statement
    if changed & ANOTHER_MODEL_OR_TASK:
        with pytest.raises(hw.InputError, match="calibrated for"):
            check_certificate(CERTIFICATE, use)
    else:
        assert check_certificate(CERTIFICATE, use) == forced


@pytest.mark.parametrize("name", ["weights", "tokenizer"])
def test_an_older_certificate_is_checked_on_what_it_holds(name):
    older = replace(CERTIFICATE, origin=ORIGIN.model_copy(update={name: None}))
    assert check_certificate(older, replace(CERTIFICATE.scope, **{name: "other"})) is older
    with pytest.raises(hw.InputError, match="the model"):
        check_certificate(older, replace(CERTIFICATE.scope, model="other"))


@pytest.mark.parametrize("change", [{"threshold": 0.01}, {"readout": "top1"}, {"max_depth": 2}])
def test_a_changed_policy_is_not_certified(change, tmp_path):
    policy = hw.calibrate(gradual(0, 2000), readouts=["margin"])
    assert policy.calibration["certified"]
    policy.save(file := tmp_path / "policy.json")
    file.write_text(json.dumps(json.loads(file.read_bytes()) | change), encoding="utf-8")
    for changed in (replace(policy, **change), hw.Policy.load(file)):
        assert not changed.calibration["certified"]
        assert "Certified" not in changed.calibration["statement"]


def test_a_signal_that_is_defined_again_has_its_new_values():
    def scaled(scale):
        @hw.readout(stops="above")
        def largest(logits):
            return scale * logits.amax(-1)

        return largest

    old, new = scaled(1), scaled(100)
    record = gradual(0, 50).with_signals([old]).with_signals([new])
    np.testing.assert_allclose(record.signal(new), 100 * gradual_arrays(0, 50)["logits"].max(-1), rtol=1e-4)
    bare = gradual(0, 50)
    assert hw.Policy(old, 3).depths(bare).mean() > hw.Policy(new, 3).depths(bare).mean()
