"""Two signals of your own. From this folder:

haltwise compare VAL TEST --signal my_signals:gini --signal my_signals:total_variation
"""

from torch import Tensor

import haltwise as hw


@hw.readout(stops="below")
def gini(logits: Tensor) -> Tensor:
    """The chance that two draws from the answer's distribution differ."""
    return 1 - logits.softmax(-1).square().sum(-1)


@hw.readout(stops="below")
def total_variation(previous: Tensor, logits: Tensor) -> Tensor:
    """How much probability the last loop moved. It takes two loops, so it can first stop at loop 2."""
    return (logits.softmax(-1) - previous.softmax(-1)).abs().sum(-1) / 2
