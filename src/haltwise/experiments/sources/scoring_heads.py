"""The early heads of a reranker, or of an NLI model that ranks labels, fitted by ridge regression.

Only differences within a list matter, so features and scores are centred within each. A head's output is
divided by its standard error, which lets one threshold serve every depth.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from haltwise.experiments.sources.cached_exits import CachedExits

FOLDS = 4
PENALTIES = (1e2, 1e3, 1e4, 1e5)


@torch.no_grad()
def fit_scoring_heads(exits: CachedExits, sizes: Sequence[int], column: int) -> None:
    """Have each head predict the last depth's logit number `column`. `sizes` are the lists', in order."""
    folds = (torch.arange(len(sizes)) % FOLDS).repeat_interleave(torch.tensor(sizes))
    scores = _centred(exits.last_logits[:, column], sizes)
    for depth, head in enumerate(exits.heads):
        assert isinstance(head, nn.Linear)
        features = _centred(exits.features[:, depth], sizes)
        spread = features.std(0).clamp(min=1e-6)
        weights, error = ridge(features / spread, scores, folds)
        head.weight.zero_()
        head.bias.zero_()
        head.weight[column] = weights / spread / max(error, 1e-6)


def ridge(x: Tensor, y: Tensor, folds: Tensor) -> tuple[Tensor, float]:
    """The weights [D] under the penalty that predicts held-out folds best, and that prediction's error."""
    parts = [(x[folds == fold], y[folds == fold]) for fold in range(FOLDS)]
    sums = [((own.T @ own).double(), (own.T @ targets).double()) for own, targets in parts]
    gram, moments = (torch.stack(each).sum(0) for each in zip(*sums, strict=True))
    identity = torch.eye(x.shape[1], dtype=torch.float64)

    def solved(gram: Tensor, moments: Tensor, penalty: float) -> Tensor:
        return torch.cholesky_solve(moments[:, None], torch.linalg.cholesky(gram + penalty * identity))[
            :, 0
        ].float()

    def error(penalty: float) -> float:
        misses = [
            own @ solved(gram - own_gram, moments - own_moments, penalty) - targets
            for (own, targets), (own_gram, own_moments) in zip(parts, sums, strict=True)
        ]
        return float(torch.cat(misses).square().mean().sqrt())

    least, penalty = min((error(each), each) for each in PENALTIES)
    return solved(gram, moments, penalty), least


def _centred(values: Tensor, sizes: Sequence[int]) -> Tensor:
    return torch.cat([each - each.mean(0) for each in values.split(list(sizes))])
