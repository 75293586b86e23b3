"""The training objectives, one class each: how the losses of all loops become one loss."""

from typing import Annotated

from haltwise.training.objectives.base import Objective, Outputs, slug
from haltwise.training.objectives.controls import FixedDepth, RandomDepths
from haltwise.training.objectives.depth_adaptive import DepthAdaptive
from haltwise.training.objectives.gates import Act, DetachedGate, Halt, LearnedGate
from haltwise.training.objectives.layerskip import LayerSkip
from haltwise.training.objectives.priors import Auto, Distillation, FixedPrior, LastLoop
from haltwise.utils.config import Registry

__all__ = [
    "OBJECTIVES",
    "Act",
    "AnyObjective",
    "Distillation",
    "FixedPrior",
    "Halt",
    "LastLoop",
    "LearnedGate",
    "Objective",
    "Outputs",
    "slug",
]

OBJECTIVES = Registry[Objective](
    "kind",
    [
        FixedPrior,
        LearnedGate,
        DetachedGate,
        Halt,
        Act,
        DepthAdaptive,
        LayerSkip,
        RandomDepths,
        FixedDepth,
        LastLoop,
        Auto,
        Distillation,
    ],
    default="fixed",
)
AnyObjective = Annotated[Objective, OBJECTIVES]
