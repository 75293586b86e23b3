"""A CUDA device that is really the CPU, for finding tensors that are in the wrong place.

It remembers which storages are "on the GPU". Their tensors report cuda:0, and are refused wherever CUDA would
refuse them. A replayed graph reuses its buffers, and may neither wait for the device nor copy from the host.
The arithmetic is the CPU's, so nothing here tests a kernel, a speed or a limit on memory.
"""

from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import MagicMock, patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from haltwise.core.states import tensors_in
from haltwise.utils.devices import Graphed

GPU = torch.device("cuda", 0)
FREE_BYTES = 2**30
aten = torch.ops.aten
# On CUDA, their indices may come from the host.
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# Their result, or its shape, has to be read back.
WAITING = {aten._local_scalar_dense, aten.nonzero, aten.equal, aten.masked_select, aten._unique2}


class PretendGpu:
    """A context manager. `operations` counts those that ran on it, and `replays` the graphs."""

    def __init__(self):
        self.storages = WeakIdKeyDictionary()
        self.operations = self.replays = 0
        self.is_trusting = self.is_replaying = self.is_in_a_call = False

    def __enter__(self):
        self.stack = ExitStack()
        answers = {"is_available": True, "is_bf16_supported": True, "device_count": 1, "_lazy_init": None}
        answers |= {"get_device_name": "a pretend GPU", "mem_get_info": (FREE_BYTES, FREE_BYTES)}
        answers |= {"memory_reserved": 0, "memory_allocated": 0, "is_current_stream_capturing": False}
        for name, answer in answers.items():
            self._patch(torch.cuda, name, lambda *_, answer=answer, **__: answer)
        streams = ("Stream", "stream", "current_stream", "graph_pool_handle")
        for name in (*streams, "set_device", "get_rng_state", "set_rng_state"):
            self._patch(torch.cuda, name, MagicMock())
        self._patch(torch.accelerator, "synchronize", lambda _: None)
        autocast = torch.autocast.__init__
        self._patch(torch.autocast, "__init__", lambda it, device_type, *a, **k: autocast(it, "cpu", *a, **k))
        self._patch(Graphed, "_capture", lambda graphed, inputs: self._capture(graphed.function, inputs))
        # These sort tensors by their real device.
        utils = torch.nn.utils
        for owner, name in [
            (torch.optim.AdamW, "step"),
            (utils, "clip_grad_norm_"),
            (utils, "get_total_norm"),
        ]:
            self._patch(owner, name, self._trusted(getattr(owner, name)))
        for owner in (torch.export, torch.onnx):  # tracers have modes of their own
            self._patch(owner, "export", partial(self._outside, owner.export))
        self.stack.enter_context(_Placement(self))
        self.stack.enter_context(_Checks(self))
        return self

    def __exit__(self, *_):
        self.stack.close()

    def holds(self, tensor):
        with torch._C.DisableTorchFunction():
            return tensor.layout == torch.strided and tensor.untyped_storage() in self.storages

    def place(self, tensor):
        with torch._C.DisableTorchFunction():
            if tensor.layout == torch.strided and not tensor.is_meta:
                self.storages[tensor.untyped_storage()] = True
        return tensor

    def move(self, tensor, device, dtype=None, copy=False):
        is_crossing = device is not None and (device.type == "cuda") != self.holds(tensor)
        if not is_crossing:
            return tensor.to(dtype or tensor.dtype, copy=copy)
        self.wait("a copy between the host and the device")
        moved = tensor.to(dtype or tensor.dtype, copy=True)
        self.storages.pop(moved.untyped_storage(), None)
        return self.place(moved) if device.type == "cuda" else moved

    def wait(self, cause):
        assert not self.is_replaying, f"a CUDA graph cannot hold {cause}"

    @contextmanager
    def trusting(self):
        """For PyTorch's own code, which makes tensors on the real device. All of them count as the GPU's."""
        with patch.object(self, "is_trusting", True), torch._C.DisableTorchFunction():
            yield

    def _trusted(self, function):
        def call(first, *more, **named):
            is_optimiser = isinstance(first, torch.optim.Optimizer)
            first = first if is_optimiser else list(first)
            if not any(map(self.holds, tensors_in(first.param_groups if is_optimiser else first))):
                return function(first, *more, **named)
            with self.trusting():
                return function(first, *more, **named)

        return call

    def _outside(self, function, *arguments, **named):
        self.__exit__()
        try:
            return function(*arguments, **named)
        finally:
            self.__enter__()

    def _capture(self, function, arguments):
        inputs, output = [each.clone() for each in arguments], torch.empty(0)

        def replay():
            self.replays += 1
            with patch.object(self, "is_replaying", True):
                result = function(*inputs)
            if output.numel():
                output.copy_(result)
            else:
                output.data = result.clone()

        return MagicMock(replay=replay), inputs, output

    def _patch(self, owner, name, value):
        self.stack.enter_context(patch.object(owner, name, value))


class _Placement(TorchFunctionMode):
    """Makes, moves and reports. A method here stands in for PyTorch's function of that name."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, function, types, arguments=(), named=None):
        named, name = dict(named or {}), getattr(function, "__name__", "")
        name = function.__self__.__name__ if name == "__get__" else name
        if name in ("to", "_parse_to", "cpu", "cuda", "pin_memory", "scaled_dot_product_attention"):
            return getattr(self, name)(function, *arguments, **named)
        if named.get("device") is not None and torch.device(named["device"]).type != "meta":
            return self._make(function, arguments, named)
        if not (arguments and isinstance(arguments[0], Tensor) and self.gpu.holds(arguments[0])):
            return function(*arguments, **named)
        if name in (reports := {"device": GPU, "is_cuda": True, "is_cpu": False}):
            return reports[name]
        if name in ("numpy", "__array__") and not named.get("force"):
            raise TypeError("a tensor on the GPU cannot become a NumPy array")
        if name in ("numpy", "tolist", "new_tensor"):
            self.gpu.wait(name)
        if name == "backward":
            with self.gpu.trusting():
                return function(*arguments, **named)
        self.gpu.is_in_a_call = True  # one_hot, for one, makes a tensor beside its input
        try:
            result = function(*arguments, **named)
        finally:
            self.gpu.is_in_a_call = False
        if name == "new_tensor":
            return self.gpu.place(result)
        return result.copy() if name == "numpy" else result

    def _parse_to(self, function, *arguments, **named):
        device, *rest = function(*arguments, **named)
        is_like_ours = arguments and isinstance(arguments[0], Tensor) and self.gpu.holds(arguments[0])
        return GPU if is_like_ours else device, *rest

    def to(self, function, tensor, *arguments, copy=False, **named):
        device, dtype, *_ = self._parse_to(torch._C._nn._parse_to, *arguments, **named)
        if device is not None and device.type == "meta":
            return function(tensor, device, dtype)
        return self.gpu.move(tensor, device, dtype, copy)

    def cpu(self, _, tensor):
        return self.gpu.move(tensor, torch.device("cpu"))

    def cuda(self, _, tensor, device=None):
        return self.gpu.move(tensor, GPU)

    def pin_memory(self, _, tensor):
        return tensor

    def scaled_dot_product_attention(self, function, *arguments, **named):
        may_use_cudnn = torch.backends.cuda.cudnn_sdp_enabled()
        assert not (may_use_cudnn and self.gpu.holds(tensors_in([arguments, named])[0])), "see varying_shapes"
        return function(*arguments, **named)

    def _make(self, function, arguments, named):
        device = torch.device(named["device"])
        if function in (torch.tensor, torch.as_tensor, torch.asarray):  # from the host's data
            return self.gpu.move(function(*arguments, **named | {"device": "cpu"}), device)
        made = function(*arguments, **named | {"device": "cpu"})
        self.gpu.storages.pop(made.untyped_storage(), None)
        return self.gpu.place(made) if device.type == "cuda" else made


class _Checks(TorchDispatchMode):
    """Refuses an operation on two devices, and puts the results of any other where its inputs are."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, operation, types, arguments=(), named=None):
        gpu, named = self.gpu, named or {}
        with torch._C.DisableTorchFunction():
            given = tensors_in([arguments, named])
            is_ours = gpu.is_trusting or (any(map(gpu.holds, given)) if given else gpu.is_in_a_call)
            if is_ours and not gpu.is_trusting:
                self._check(operation.overloadpacket, arguments, given)
            result = operation(*arguments, **named)
            if is_ours:
                gpu.operations += 1
                inputs = {id(each.untyped_storage()) for each in given if each.layout == torch.strided}
                for each in tensors_in(result):
                    if id(each.untyped_storage()) not in inputs:
                        gpu.place(each)
        return result

    def _check(self, operation, arguments, given):
        gpu = self.gpu
        if operation in WAITING:
            gpu.wait(str(operation))
        if operation in INDEXING and gpu.holds(arguments[0]):
            indices = tensors_in(arguments[1])
            if any(each.dtype == torch.bool or not gpu.holds(each) for each in indices):
                gpu.wait("indexing by a mask, or by indices from the host")
            given = tensors_in(arguments[2:])
        on_the_host = [each for each in given if each.ndim and each.numel() and not gpu.holds(each)]
        if on_the_host and operation == aten.copy_:
            gpu.wait("a copy between the host and the device")
        elif on_the_host:
            raise RuntimeError(f"{operation} got tensors on both the GPU and the CPU")
