"""The user's own model, made by the function that FILE.py:NAME names."""

from typing import Any

import torch

from haltwise.core.protocols import modules_of
from haltwise.inference.model import Model, runner_of
from haltwise.utils.devices import choose_device, choose_dtype
from haltwise.utils.errors import InputError, error_context
from haltwise.utils.imports import import_object, is_reference

OWN_WEIGHTS = "weights.safetensors"  # all that a study keeps of the user's own model


def own_model(
    reference: str, loops: int | None, device: str | torch.device, dtype: str | torch.dtype
) -> Model:
    """It stays on the device and in the dtype that its function chose, unless others are asked for."""
    factory = import_object(reference, "model")
    if not callable(factory) or (hasattr(factory, "step") and not isinstance(factory, type)):
        raise InputError(f"{reference} must be a function of no arguments that returns a LoopedModel")
    made = factory()
    with error_context(reference):
        model = (
            made if isinstance(made, Model) else Model(made, class_names=getattr(made, "class_names", None))
        )
    for module in modules_of(model.module):
        module.eval()
        if device != "auto":
            module.to(choose_device(device))
        if dtype != "auto":
            module.to(choose_dtype(dtype, runner_of(model).device))
    _with_loops(model.module, reference, loops)
    return model


def _with_loops(module: Any, reference: str, loops: int | None) -> Any:
    if loops is not None:
        if loops < 1:
            raise InputError(f"loops must be a whole number of at least 1, not {loops!r}")
        try:
            module.loops = loops
        except AttributeError:
            raise InputError(f"{reference}: its loops cannot be set; make loops a plain attribute") from None
    return module


def new_module(reference: str, loops: int | None, seed: int) -> Any:
    """The user's own model for a study to train, with the first weights that this seed gives."""
    if not is_reference(reference):
        raise InputError(f"name your model's function as FILE.py:NAME or module:NAME, not {reference!r}")
    with torch.random.fork_rng(devices=[]):
        import_object(reference, "model")  # a file may set a seed of its own as it is imported
        torch.default_generator.manual_seed(seed)
        module = own_model(reference, None, "auto", "auto").module
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"{reference}: a study saves the weights that it trains, so it needs an nn.Module")
    return _with_loops(module, reference, None if loops == module.loops else loops)
