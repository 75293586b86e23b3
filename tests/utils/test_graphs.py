import gc

import pytest
import torch

from haltwise.utils.devices import WARM_UP_CALLS, Graphed

pytestmark = pytest.mark.gpu


def replayed(function):
    graphed = Graphed(function, torch.device("cuda"))
    for value in range(WARM_UP_CALLS + 2):
        assert graphed(torch.full((2,), value, device="cuda")).tolist() == [2 * value] * 2
    assert graphed.graphs
    return graphed


def test_a_graph_from_inference_mode_does_not_hinder_one_outside_it():
    with torch.inference_mode():
        first = replayed(lambda x: 2 * x)
    assert replayed(lambda x: 2 * x).graphs.keys() == first.graphs.keys()


def test_no_garbage_is_collected_while_recording():
    collecting = []
    replayed(lambda x: collecting.append(gc.isenabled()) or 2 * x)
    assert collecting == [True] * WARM_UP_CALLS + [False]
    assert gc.isenabled()
