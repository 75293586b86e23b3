"""Adaptive depth for looped Transformers: record a trajectory once, then choose where to stop.

The names in `__all__` are the public interface. They load on first use, so that the command line
starts without PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from haltwise.errors import InputError
from haltwise.version import __version__

if TYPE_CHECKING:
    from haltwise.analysis import audit, calibrate, compare, diagnose, evidence, fit_gate
    from haltwise.models.protocol import LoopedModel
    from haltwise.policy import Policy
    from haltwise.readouts import readout
    from haltwise.runtime.check import check_adapter
    from haltwise.runtime.loading import load
    from haltwise.runtime.model import Model
    from haltwise.trajectories import Trajectories

_HOMES = {
    "LoopedModel": "models.protocol",
    "Model": "runtime.model",
    "Policy": "policy",
    "Trajectories": "trajectories",
    "audit": "analysis",
    "calibrate": "analysis",
    "check_adapter": "runtime.check",
    "compare": "analysis",
    "diagnose": "analysis",
    "evidence": "analysis",
    "fit_gate": "analysis",
    "load": "runtime.loading",
    "readout": "readouts",
}

__all__ = [
    "InputError",
    "LoopedModel",
    "Model",
    "Policy",
    "Trajectories",
    "__version__",
    "audit",
    "calibrate",
    "check_adapter",
    "compare",
    "diagnose",
    "evidence",
    "fit_gate",
    "load",
    "readout",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'haltwise' has no attribute {name!r}")
    return getattr(import_module(f"haltwise.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
