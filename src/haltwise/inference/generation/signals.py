"""A readout's signal for tokens that are at different loops."""

from collections.abc import Sequence

import torch
from torch import Tensor

from haltwise.core.readouts import Readout, SignalTracker, should_stop
from haltwise.inference.engine import LivePolicy


class ExitRule:
    """Says which tokens a policy stops. A token keeps one of the `lanes` from its first loop to its last.

    Most signals take a fixed number of loops, or can be padded to one, and are computed for all tokens in one
    call. Any other is followed by a tracker for each token.
    """

    def __init__(self, readout: Readout, policy: LivePolicy, lanes: int) -> None:
        self.readout = readout
        self.threshold = policy.threshold
        self.lanes = lanes
        self.is_batched = not readout.has_state and (
            not readout.reads_all_loops or readout.padding is not None
        )
        self.earlier_loops = (policy.cap - 1 if readout.reads_all_loops else readout.first_loop) - 1
        self.history: Tensor | None = None  # [earlier loops, lanes, ...], the newest last
        self.trackers: dict[int, SignalTracker] = {}

    def begin(self, lanes: Tensor) -> None:
        """Forget the tokens that had these lanes."""
        if self.history is not None and self.readout.padding is not None:
            self.history.index_fill_(1, lanes, self.readout.padding)

    def stops(self, values: Tensor, lanes: Tensor, loops: Sequence[int]) -> list[bool]:
        """Take in the field that the readout reads [n, ...], after each token's newest loop."""
        readout = self.readout
        signal = self._together(values, lanes) if self.is_batched else self._each(values, lanes, loops)
        stop = should_stop(signal.numpy(force=True), readout.stops, self.threshold).tolist()
        return [holds and loop >= readout.first_loop for holds, loop in zip(stop, loops, strict=True)]

    def _together(self, values: Tensor, lanes: Tensor) -> Tensor:
        readout = self.readout
        count = self.earlier_loops
        if count and self.history is None:
            like = readout.keep(values.float(), None) if readout.keep else values.float()
            self.history = like.new_full((count, self.lanes, *like.shape[1:]), readout.padding or 0)
        tracker = SignalTracker(
            readout, () if self.history is None else self.history.index_select(1, lanes).unbind()
        )
        signal = tracker.update({readout.reads: values})
        if self.history is not None:
            self.history.index_copy_(1, lanes, torch.stack(tracker.history[-count:]))
        assert signal is not None
        return signal

    def _each(self, values: Tensor, lanes: Tensor, loops: Sequence[int]) -> Tensor:
        signals = []
        undefined = torch.full((1,), torch.nan, device=values.device)
        for value, lane, loop in zip(values.split(1), lanes.tolist(), loops, strict=True):
            if loop == 1:
                self.trackers[lane] = SignalTracker(self.readout)
            signal = self.trackers[lane].update({self.readout.reads: value})
            signals.append(undefined if signal is None else signal)
        return torch.cat(signals)
