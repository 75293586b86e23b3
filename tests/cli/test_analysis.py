import numpy as np
import pytest
from helpers.planted import planted_arrays

from haltwise import Policy, Trajectories


@pytest.fixture
def files(tmp_path):
    """Validation data as arrays, and test data as a record."""
    np.savez(tmp_path / "val.npz", **planted_arrays(0, 600, gate="noise"))
    Trajectories.from_arrays(**planted_arrays(1, 600, gate="noise")).save(tmp_path / "test.safetensors")
    return tmp_path / "val.npz", tmp_path / "test.safetensors"


def test_compare(cli, files):
    assert "D@90" in cli("compare", *files, "--targets", 0.9).out
    found = cli("compare", *files, "--json").json
    assert found["frontiers"]["margin"]["depth_at"][0] < found["frontiers"]["fixed"]["depth_at"][0]


def test_compare_with_fitted_gates(cli, tmp_path, files):
    paths = [tmp_path / "a.npz", tmp_path / "b.npz"]
    for seed, path in enumerate(paths):
        np.savez(path, **planted_arrays(seed, 60, width=2))
    frontiers = cli("compare", *paths, "--fit-gates", "--json").json["frontiers"]
    assert sum(frontier["fitted"] for frontier in frontiers.values()) == 4
    refused = cli("compare", *files, "--fit-gates")
    assert (refused.code, "val.npz" in refused.err, "hidden states" in refused.err) == (2, True, True)


def test_diagnose(cli, files):
    assert cli("diagnose", *files, "--target", 0.95).out.startswith("The readout is the bottleneck.")
    found = cli("diagnose", *files, "--reference", *files, "--readout", "margin", "--json").json
    assert (found["bottleneck"], found["trajectory_gap"]["value"]) == ("none", 0)


def test_calibrate_then_audit(cli, files, tmp_path):
    out = tmp_path / "policy.json"
    found = cli("calibrate", files[0], "--out", out, "--max-drop", 0.03, "--readout", "margin", "--json").json
    assert (found["readout"], found["threshold"]) == ("margin", Policy.load(out).threshold)
    assert cli("audit", files[1], "--policy", out, "--json").json["verdict"] == "holds"
    assert cli("calibrate", files[0], "--no-certify").out.startswith("Uncertified")
    Policy.fixed(1).save(out)
    broken = cli("audit", files[1], "--policy", out)
    assert (broken.code, broken.out[:20]) == (1, "The policy is broken")


def test_calibrate_does_not_overwrite_its_record(cli, files):
    assert cli("calibrate", files[1], "--out", files[1]).code == 2
    assert len(Trajectories.load(files[1])) == 600


@pytest.mark.parametrize("command", ["compare", "diagnose"])
def test_a_copy_in_another_format_is_still_the_same_record(cli, files, tmp_path, command):
    Trajectories.load(files[0]).save(tmp_path / "copy.safetensors")
    refused = cli(command, files[0], tmp_path / "copy.safetensors")
    assert (refused.code, "copy.safetensors" in refused.err, "same rows" in refused.err) == (2, True, True)
