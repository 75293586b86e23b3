"""Adaptive depth for looped Transformers: record a trajectory once, then choose where to stop.

The names in `__all__` are the public interface. They load on first use, so that the command line
starts without PyTorch.
"""

from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from haltwise.utils import display as _display
from haltwise.utils.errors import InputError
from haltwise.version import __version__

if TYPE_CHECKING:
    from haltwise import losses
    from haltwise.analysis.calibrate import calibrate
    from haltwise.analysis.compare import compare
    from haltwise.analysis.diagnose import diagnose
    from haltwise.analysis.evidence import evidence
    from haltwise.analysis.fit_gate import fit_gate
    from haltwise.api import evaluate, export, finetune, report, speedup, study
    from haltwise.core.policy import Policy
    from haltwise.core.protocols import LoopedModel
    from haltwise.core.readouts import readout
    from haltwise.core.trajectories import Trajectories
    from haltwise.experiments.audit import audit
    from haltwise.experiments.calibrate_generation import calibrate_generation
    from haltwise.experiments.calibrate_positions import calibrate_positions
    from haltwise.inference.check import check_adapter
    from haltwise.inference.loading import load
    from haltwise.inference.model import Model
    from haltwise.pipelines import pipeline
    from haltwise.training.in_place import train

_display.current = partial(import_module, "haltwise.reporting.display")

_HOMES = {
    "LoopedModel": "core.protocols",
    "Model": "inference.model",
    "Policy": "core.policy",
    "Trajectories": "core.trajectories",
    "audit": "experiments.audit",
    "calibrate": "analysis.calibrate",
    "calibrate_generation": "experiments.calibrate_generation",
    "calibrate_positions": "experiments.calibrate_positions",
    "check_adapter": "inference.check",
    "compare": "analysis.compare",
    "diagnose": "analysis.diagnose",
    "evaluate": "api",
    "evidence": "analysis.evidence",
    "export": "api",
    "finetune": "api",
    "fit_gate": "analysis.fit_gate",
    "load": "inference.loading",
    "pipeline": "pipelines",
    "readout": "core.readouts",
    "report": "api",
    "speedup": "api",
    "study": "api",
    "train": "training.in_place",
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
    "calibrate_generation",
    "calibrate_positions",
    "check_adapter",
    "compare",
    "diagnose",
    "evaluate",
    "evidence",
    "export",
    "finetune",
    "fit_gate",
    "load",
    "losses",
    "pipeline",
    "readout",
    "report",
    "speedup",
    "study",
    "train",
]


def __getattr__(name: str) -> Any:
    if name == "losses":
        return import_module("haltwise.losses")
    if name not in _HOMES:
        raise AttributeError(f"module 'haltwise' has no attribute {name!r}")
    return getattr(import_module(f"haltwise.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
