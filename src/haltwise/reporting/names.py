"""What tables and figures call a readout and a model."""

from haltwise.analysis.fit_gate import REFITS
from haltwise.core.readouts import FIXED
from haltwise.experiments.summary import ExperimentSummary, VariantSummary


def readout_name(name: str) -> str:
    if name in REFITS:
        gate, objective = REFITS[name]
        return f"{'MLP' if gate == 'mlp' else gate} refit, {objective.replace('_', ' ')}"
    return "fixed depth" if name == FIXED.name else name


def model_name(variant: VariantSummary, *, beta: bool = False) -> str:
    rate = f"β = {variant.beta:g}" if beta and variant.beta is not None else ""
    return ", ".join(filter(None, [variant.objective, variant.prior, rate]))


def best_variants(experiment: ExperimentSummary) -> list[VariantSummary]:
    """Each objective at its best β, with a prior's variants together."""
    priors = [variant.prior for variant in experiment.variants]
    return sorted(
        (each for each in experiment.variants if each.best), key=lambda each: priors.index(each.prior)
    )
