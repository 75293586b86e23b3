"""Arrays that are well formed, but not what haltwise needs."""

import numpy as np
import pytest
from scipy.special import softmax

import haltwise as hw


def test_probabilities_in_place_of_logits_get_a_warning(caplog):
    probabilities = softmax(np.random.default_rng(0).normal(size=(20, 3, 4)), -1)
    hw.Trajectories.from_arrays(np.log(probabilities))
    assert not caplog.text
    hw.Trajectories.from_arrays(probabilities.astype(np.float16))
    assert "if they are probabilities, give their log" in caplog.text


def test_a_lone_array_file_says_how_to_save_a_record(tmp_path):
    np.save(tmp_path / "logits.npy", np.zeros((2, 3, 4)))
    with pytest.raises(hw.InputError, match=r"logits\.npy: .*np\.savez"):
        hw.Trajectories.load(tmp_path / "logits.npy")
