"""A fake accelerator, which computes on the CPU and enforces the restrictions of a real device."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from swarmfit.compute import devices

aten = torch.ops.aten
DEVICE = torch.device("meta")  # It is only a label: the data is on the CPU.
MATMUL_OPS = {aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten.mv}
SYNC_OPS = {aten._local_scalar_dense, aten.equal, aten.nonzero, aten._unique2, aten.masked_select}
NONDETERMINISTIC_OPS = {
    aten.scatter_add,
    aten.scatter_add_,
    aten.index_add,
    aten.index_add_,
    aten.cumsum,
}
CROSS_DEVICE_OPS = {aten._to_copy, aten.copy_, aten.index, aten.index_put_, aten.index_put}


class FakeDeviceTensor(torch.Tensor):
    """A wrapper of `cpu_tensor` that reports `DEVICE` as its device."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, cpu_tensor):
        layout = {"strides": cpu_tensor.stride(), "storage_offset": cpu_tensor.storage_offset()}
        tensor = cls._make_wrapper_subclass(
            cls, cpu_tensor.shape, **layout, dtype=cpu_tensor.dtype, device=DEVICE
        )
        tensor.cpu_tensor = cpu_tensor
        return tensor

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return FakeAccelerator.current.__torch_dispatch__(function, types, args, kwargs)

    def __deepcopy__(self, memo):
        return self.detach().clone()

    def __reduce_ex__(self, protocol):
        return self.cpu_tensor.__reduce_ex__(protocol)

    def __repr__(self):
        return f"FakeDeviceTensor({self.cpu_tensor})"


class FakeAccelerator(TorchDispatchMode):
    """A dispatch mode that rejects mixed devices and operations that are nondeterministic on CUDA.

    While TF32 is enabled, float32 matrix products keep 10 mantissa bits of their inputs.

    Attributes:
        has_float64: False to simulate Apple's MPS.
        sync_count: The number of host-device synchronizations so far.
    """

    current, device = None, DEVICE
    has_float64, sync_count = True, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs, op = dict(kwargs or {}), function.overloadpacket
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
        wrappers = {id(tensor.cpu_tensor): tensor for tensor in tensors if is_on_device(tensor)}
        target_device = kwargs.get("device")
        if not wrappers and target_device != DEVICE:
            return function(*args, **kwargs)
        if op not in CROSS_DEVICE_OPS:
            assert all(is_on_device(tensor) or not tensor.dim() for tensor in tensors), function
        is_to_host = target_device not in (None, DEVICE) or (op is aten.copy_ and args[0].is_cpu)
        has_mask = op is aten.index and any(index.dtype == torch.bool for index in tensors[1:])
        self.sync_count += is_to_host or has_mask or op in SYNC_OPS
        assert function not in (aten.median.dim, aten.nanmedian.dim)
        if op in NONDETERMINISTIC_OPS and args[0].is_floating_point():
            # Only a sum of one term is independent of the order of addition.
            assert op is aten.scatter_add and args[2].shape[args[1]] == 1, function

        args, kwargs = tree_map(lambda leaf: getattr(leaf, "cpu_tensor", leaf), (args, kwargs))
        uses_tf32 = torch.backends.mkldnn.matmul.fp32_precision == "tf32"
        if uses_tf32 and op in MATMUL_OPS and args[0].dtype == torch.float32:
            args = [(tensor.view(torch.int32) & -(2**13)).view(tensor.dtype) for tensor in args]
        if target_device:
            kwargs["device"] = torch.device("cpu")
        result = function(*args, **kwargs)
        if is_to_host:
            return result
        return tree_map(lambda leaf: self._wrap_result(leaf, wrappers), result)

    def _wrap_result(self, result, wrappers):
        if not torch.is_tensor(result):
            return result
        if result.dtype == torch.float64 and not self.has_float64:
            raise TypeError("MPS has no float64")
        return wrappers[id(result)] if id(result) in wrappers else FakeDeviceTensor(result)


class HostConversionMode(TorchFunctionMode):
    """A mode for conversions between tensors and Python values, which bypass the dispatcher."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function in (torch.tensor, torch.as_tensor) and kwargs.get("device") == DEVICE:
            return function(*args, **kwargs | {"device": None}).to(DEVICE)
        if args and is_on_device(args[0]):
            if function is torch.Tensor.tolist or kwargs.get("force"):
                return function(args[0].detach().cpu(), **kwargs)
            if function is torch.Tensor.new_tensor:
                return torch.tensor(args[1], dtype=kwargs.get("dtype", args[0].dtype)).to(DEVICE)
            if function is torch.Tensor.__setitem__ and not torch.is_tensor(args[2]):
                args = (*args[:2], torch.tensor(args[2]))
        return function(*args, **kwargs)


def is_on_device(value):
    return isinstance(value, FakeDeviceTensor)


@pytest.fixture
def cuda():
    """An active `FakeAccelerator` with float64."""
    with FakeAccelerator() as FakeAccelerator.current, HostConversionMode():
        yield FakeAccelerator.current


@pytest.fixture
def mps(cuda, monkeypatch):
    """An active `FakeAccelerator` without float64."""
    cuda.has_float64 = False
    monkeypatch.setattr(devices, "DEVICE_TYPES_WITHOUT_FLOAT64", {DEVICE.type})
    return cuda
