"""CUDA graphs: replay a function's kernels without the Python that launched them."""

import gc
from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

WARM_UP_CALLS = 3

_Recording = tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]  # with its inputs and its output


class Graphed:
    """Calls a function of tensors, recording one graph for each set of shapes that keeps coming back.

    The function must not wait for the device. Its result is valid only until the next call. The
    warm-up calls are real ones, so a function with effects, such as a training step, has them once.
    """

    def __init__(self, function: Callable[..., Tensor], device: torch.device) -> None:
        self.function, self.device = function, device
        self.calls: Counter[tuple[torch.Size, ...]] = Counter()
        self.graphs: dict[tuple[torch.Size, ...], _Recording] = {}
        self.stream, self.pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def __call__(self, *arguments: Tensor) -> Tensor:
        shapes = tuple(argument.shape for argument in arguments)
        if shapes not in self.graphs:
            self.calls[shapes] += 1
            if self.calls[shapes] <= WARM_UP_CALLS:
                return self._warm_up(arguments)
            self.graphs[shapes] = self._record(arguments)
        graph, inputs, output = self.graphs[shapes]
        for fixed, argument in zip(inputs, arguments, strict=True):
            fixed.copy_(argument)
        graph.replay()
        return output

    def _warm_up(self, arguments: tuple[Tensor, ...]) -> Tensor:
        """On the stream that will record, where libraries then set up their workspaces."""
        self.stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self.stream):
            output = self.function(*arguments)
        torch.cuda.current_stream(self.device).wait_stream(self.stream)
        return output

    def _record(self, arguments: tuple[Tensor, ...]) -> _Recording:
        gradients, collecting = torch.is_grad_enabled(), gc.isenabled()
        gc.disable()  # collecting a dead model's graphs in the middle would spoil this one
        try:
            # All graphs share the random generator's tensors. Made in inference mode, those would
            # refuse any later graph outside it, such as a training step's.
            with (
                torch.cuda.device(self.device),
                torch.inference_mode(False),
                torch.set_grad_enabled(gradients),
            ):
                graph, inputs = torch.cuda.CUDAGraph(), [argument.clone() for argument in arguments]
                with torch.cuda.graph(graph, pool=self.pool, stream=self.stream):
                    return graph, inputs, self.function(*inputs)
        finally:
            if collecting:
                gc.enable()
