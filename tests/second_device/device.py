"""A second device for a machine that has none: the CPU's arithmetic, with CUDA's rules.

Its tensors are ordinary ones of PyTorch's spare back end, and their memory lies on the host. An
operator checks where its arguments are, as CUDA's does, and then runs the CPU's kernel on it.

`install` cannot be undone, and makes this the process's `torch.accelerator`. So only a child
process may call it: see child.py.
"""

import contextlib
import functools

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch.autograd import DeviceType
from torch.utils import backend_registration

from trainer.compute import world

NAME = "second"
MIXED = "Expected all tensors to be on the same device"

aten = torch.ops.aten
_TorchGenerator = torch.Generator
_CPU_KERNEL = DispatchKeySet(DispatchKey.CPU)
_SUBCLASS = DispatchKey.Python
_AUTOCAST = DispatchKeySet(DispatchKey.AutocastPrivateUse1)
# These choose a kernel by the device's type, and have none for a type that they do not know.
_CHOOSERS = {"aten::copy_", "aten::convolution", "aten::convolution_backward"}
# These touch no memory, so the CPU's kernel can take the device's tensor itself.
_VIEWS = {"aten::as_strided", "aten::view", "aten::_reshape_alias"}
_INDEXING = {aten.index, aten._index_put_impl_}
_MATMULS = {aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten.addmv, aten.dot}
_COLLECTIVES = "allreduce_ allgather_ _allgather_base_ _reduce_scatter_base_ broadcast_ barrier"
# What CUDA's autocast does to the operators that our models call.
_IN_16_BITS = "linear matmul mm bmm addmm baddbmm einsum conv1d conv2d conv3d"
_IN_16_BITS += " scaled_dot_product_attention"
_IN_FP32 = "softmax.int log_softmax.int layer_norm group_norm rms_norm exp log rsqrt softplus"
_IN_FP32 += " pow.Tensor_Scalar sum sum.dim_IntList cumsum"

operators_run = 0
_libraries = []  # Kernels last as long as their library does.


def install():
    """Register the device, and give it to every command that does not ask for the CPU."""
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Module())
    torch.autograd.set_multithreading_enabled(False)
    _libraries.extend(torch.library.Library(space, "IMPL") for space in ("aten", "c10d", "_"))
    kernels, collectives, fallbacks = _libraries

    for name in _with_kernel("CPU") & _with_kernel("CUDA") | _CHOOSERS:
        kernel = _view if name in _VIEWS else _run
        kernels.impl(name, functools.partial(kernel, name), "PrivateUse1")
    kernels.impl("_has_compatible_shallow_copy_type", _can_replace_data, "AutogradPrivateUse1")
    for name in _COLLECTIVES.split():
        collectives.impl(name, functools.partial(_run, f"c10d::{name}"), "PrivateUse1")
    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for names, dtype in ((_IN_16_BITS, None), (_IN_FP32, torch.float32)):
        for name in names.split():
            kernels.impl(name, functools.partial(_autocast, name, dtype), "AutocastPrivateUse1")

    torch.Generator = _Generator
    # Blocks are still traced and differentiated, but Inductor has no code for this device.
    torch.compile = functools.partial(torch.compile, backend="aot_eager")
    # PyTorch's own would allocate in C++, where this device has no allocator, and crash.
    torch.UntypedStorage.clone = _clone_storage
    torch.UntypedStorage.resize_ = _resize_storage
    world._pick_device = lambda kind, *_: torch.device("cpu" if kind == "cpu" else f"{NAME}:0")


class _Module(backend_registration._DummyBackendModule):
    """`torch.second`. The device draws from the CPU's generator."""

    class Stream(torch.cpu.Stream):
        """There is only one, and nothing to wait for."""

        stream_id, device_index, device_type = 0, 0, int(DeviceType.PrivateUse1)

    Event = torch.cpu.Event

    def current_stream(self, device=None):
        return self.Stream()

    def stream(self, stream):
        return contextlib.nullcontext()

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def device(self, device):
        return contextlib.nullcontext()


class _AnyGenerator(type(_TorchGenerator)):
    def __instancecheck__(cls, instance):
        return isinstance(instance, _TorchGenerator)


class _Generator(_TorchGenerator, metaclass=_AnyGenerator):
    """The CPU's, which remembers the device that it was made for."""

    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.made_for = torch.device(device)
        return generator

    @property
    def device(self):
        return self.made_for


def _can_replace_data(*tensors):
    """As for CUDA, `tensor.data = other` may move a plain tensor between host and device."""
    return not any(each.is_meta or torch._C._dispatch_keys(each).has(_SUBCLASS) for each in tensors)


def _resize_storage(storage, size, resize=torch.UntypedStorage.resize_):
    """FSDP frees a storage, and later asks for the same size again. The device just keeps it."""
    return storage if storage.device.type == NAME else resize(storage, size)


def _clone_storage(storage):
    whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return whole.clone().untyped_storage()


def _with_kernel(key):
    names = torch._C._dispatch_get_registrations_for_dispatch_key(key)
    return {name for name in names if name.startswith("aten::")}


@functools.cache
def _operator(name):
    space, _, name = name.rpartition("::")
    packet, _, overload = name.partition(".")
    return getattr(getattr(getattr(torch.ops, space or "aten"), packet), overload or "default")


def _autocast(name, dtype, /, *args, **kwargs):
    def cast(value):
        is_eligible = _is_on_device(value) and value.is_floating_point()
        if not is_eligible or value.dtype == torch.float64:
            return value
        return value.to(dtype or torch.get_autocast_dtype(NAME))

    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
        return _operator(name)(*_map(cast, args), **_map(cast, kwargs))


def _view(name, /, *args):
    return _operator(name).redispatch(_CPU_KERNEL, *args)


def _run(name, /, *args, **kwargs):
    global operators_run
    operators_run += 1
    operator = _operator(name)
    _check_devices(operator, args, kwargs)
    if operator.overloadpacket in _MATMULS and not args[0].is_floating_point():
        raise RuntimeError(f"CUDA has no {operator} for {args[0].dtype}")
    call = _Call()
    args, kwargs = _map(call.to_host, args), _map(call.to_host, kwargs)
    if operator is aten.histc.default:  # Only CUDA's takes integers.
        return call.to_device(operator(args[0].double(), *args[1:]).to(args[0].dtype))
    # A Python number that stood for a tensor arrives as a number, which another overload takes.
    if any(isinstance(value, int | float) for _, value in _tensor_arguments(operator, args, {})):
        operator = operator.overloadpacket
    return _map(call.to_device, operator(*args, **kwargs))


def _check_devices(operator, args, kwargs):
    if operator is aten.copy_.default:
        return
    generator = kwargs.get("generator")
    if generator and generator.device.type != NAME:
        raise RuntimeError(f"{MIXED}, but {operator} was given the CPU's generator")
    for parameter, value in _tensor_arguments(operator, args, kwargs):
        if parameter.name == "indices" and operator.overloadpacket in _INDEXING:
            continue
        for each in value if isinstance(value, list | tuple) else [value]:
            # A single number may be read from the host.
            if isinstance(each, torch.Tensor) and each.is_cpu and (each.ndim or parameter.is_write):
                raise RuntimeError(f"{MIXED}, but `{parameter.name}` of {operator} is on the CPU")


def _tensor_arguments(operator, args, kwargs):
    for place, parameter in _tensor_parameters(operator):
        yield parameter, args[place] if place < len(args) else kwargs.get(parameter.name)


@functools.cache
def _tensor_parameters(operator):
    parameters = enumerate(operator._schema.arguments)
    return [(place, each) for place, each in parameters if "Tensor" in str(each.type)]


class _Call:
    """Views one operator's arguments from the host, and its results from the device."""

    def __init__(self):
        self._tensors, self._storages = {}, {}

    def to_host(self, value):
        if isinstance(value, torch.device) and value.type == NAME:
            return torch.device("cpu")
        if isinstance(value, torch.UntypedStorage):
            return self._host_storage(value)
        if not isinstance(value, torch.Tensor):
            return value
        view = value
        if _is_on_device(value):
            view = torch.empty(0, dtype=value.dtype, device="cpu")
            view.set_(self._host_storage(value.untyped_storage()), *_layout(value))
        self._tensors[id(view)] = value
        return view

    def to_device(self, value):
        if not isinstance(value, torch.Tensor):
            return value
        # An argument that is returned stays the same object, though its shape may have changed.
        tensor = self._tensors.get(id(value))
        if tensor is value:
            return value
        if tensor is None:
            tensor = torch._C._acc.create_empty_tensor((0,), value.dtype)
        storage = self._device_storage(value.untyped_storage())
        with torch._C._AutoDispatchBelowADInplaceOrView():
            aten.set_.source_Storage_storage_offset.redispatch(
                _CPU_KERNEL, tensor, storage, *_layout(value)
            )
        return tensor

    def _host_storage(self, storage):
        host = storage.host if storage.nbytes() else torch.UntypedStorage()
        self._storages[host.data_ptr()] = storage
        return host

    def _device_storage(self, host):
        storage = self._storages.get(host.data_ptr())
        if storage is None:
            storage = torch._C._construct_storage_from_data_pointer(
                host.data_ptr(), torch.device(NAME, 0), host.nbytes()
            )
            storage.host = host
        return storage


def _is_on_device(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def _layout(tensor):
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def _map(function, value):
    """Several times quicker than PyTorch's `tree_map`."""
    if isinstance(value, list | tuple):
        return type(value)([_map(function, each) for each in value])
    if isinstance(value, dict):
        return {name: _map(function, each) for name, each in value.items()}
    return function(value)
