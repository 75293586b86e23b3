import pytest
import torch

from haltwise.utils import devices


@pytest.mark.parametrize(("device", "visible", "warns"), [("auto", "0", 1), ("auto", "", 0), ("cpu", "0", 0)])
def test_an_unused_driver_is_mentioned_once(tmp_path, monkeypatch, caplog, device, visible, warns):
    monkeypatch.setattr(devices, "NVIDIA_DRIVER", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    devices._warn_of_an_unused_gpu.cache_clear()
    assert devices.choose_device(device) == devices.choose_device(device) == torch.device("cpu")
    assert caplog.text.count("NVIDIA driver") == warns


def test_a_compiler_that_fails_costs_one_warning(monkeypatch, caplog):
    def broken(graph, inputs):
        raise RuntimeError("no C++ compiler")

    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, dynamic: compile_(function, backend=broken))
    doubled = devices.compiled(lambda x: 2 * x, dynamic=True)
    assert [doubled(torch.tensor(value)).item() for value in (1, 2)] == [2, 4]
    assert caplog.text.count("runs eagerly") == 1


def test_a_capture_that_fails_costs_one_warning(monkeypatch, caplog):
    def refuse(self, arguments):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(torch.cuda, "Stream", lambda device: None)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    monkeypatch.setattr(devices, "WARM_UP_CALLS", 0)
    monkeypatch.setattr(devices.Graphed, "_capture", refuse)
    doubled = devices.Graphed(lambda x: 2 * x, torch.device("cpu"))
    assert [doubled(torch.tensor(value)).item() for value in (1, 2)] == [2, 4]
    assert caplog.text.count("could not be captured") == 1


def test_memory_that_pytorch_has_cached_counts_as_free(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (10, 80))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 60)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 25)
    assert devices.free_memory(torch.device("cuda")) == 45
