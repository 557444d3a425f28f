"""A stand-in for a CUDA device, so that code for one can be tested on any machine.

Within `stand_in()` every tensor is still in the host's memory, but its storage bears the name of a
device, so that views, `.data =` and `Module.to` behave as they really do. `_Interface` answers for
the device in Python, and `_Rules` carries the names through each ATen operation, backward passes
included, refusing what CUDA refuses. Triton's interpreter runs the fused product.

It shows where tensors are, except that unpickled ones come back on the host. It says nothing of a
GPU's rounding, speed or use of memory.
"""

from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from unittest import mock

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._C import _SetExcludeDispatchKeyGuard as _excluding
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils import _device
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
MEMORY = 2**33
aten = torch.ops.aten

_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_LIKE_POINTWISE = {
    *(aten.where, aten.masked_fill, aten.masked_fill_, aten.fill, aten.fill_),
    *(aten.index_fill, aten.index_fill_, aten.floor_divide, aten.complex, aten.polar),
}
_PRODUCTS = {aten.mm, aten.bmm, aten.mv, aten.dot, aten.addmm, aten.addmv, aten.baddbmm}
_CONSTRUCTORS = _device._device_constructors()


def _tensors(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _place(tensor):
    """Its device. None for a temporary of torch's own, which is wherever its operands are."""
    with torch._C.DisableTorchFunction():
        if torch._C._has_storage(tensor):
            return getattr(tensor.untyped_storage(), "place", CPU)
        return None


def _put(tensor, place):
    with torch._C.DisableTorchFunction():
        if torch._C._has_storage(tensor):
            tensor.untyped_storage().place = place
    return tensor


def _named(device):
    return CUDA if torch.device(device).type == "cuda" else CPU


def _default_device():
    """The mode that applies it comes after `_Interface`, where there is no such device."""
    modes = reversed(_get_current_function_mode_stack())
    return next((mode.device for mode in modes if isinstance(mode, _device.DeviceContext)), None)


def _common(places):
    return CUDA if CUDA in places else CPU if set(places) == {CPU} else None


def _refuse_as_cuda_does(func, args, kwargs, on_host):
    """For an operation on the device. `on_host` holds those of its operands that are not."""
    op = func.overloadpacket
    if op is aten.copy_:
        on_host = []
    elif op in _INDEXING:  # indices may be on the host, and so may one value to write
        indices = {id(index) for index in args[1]}
        on_host = [t for t in on_host if t is args[0] or (t.ndim and id(t) not in indices)]
    elif op in _LIKE_POINTWISE or torch.Tag.pointwise in func.tags:  # one number may be read there
        written = args[0] if func._schema.name.endswith("_") else kwargs.get("out")
        on_host = [t for t in on_host if t.ndim or t is written]
    if on_host:
        raise RuntimeError(f"Expected all tensors to be on the same device, in {op}.")
    if op in _PRODUCTS and not (args[0].is_floating_point() or args[0].is_complex()):
        raise RuntimeError(f"{op} is not implemented on CUDA for {args[0].dtype}.")


class _Rules(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            given = [(t, _place(t)) for t in _tensors((*args, *kwargs.values()))]
            on_host = [t for t, place in given if place == CPU]
            where = _common([place for _, place in given])
            if where == CUDA:
                _refuse_as_cuda_does(func, args, kwargs, on_host)
            elif any(t.ndim for t in on_host):
                where = CPU
            # A dispatch mode turns off lazy conjugates, which operations such as pinv use within.
            with _excluding(DispatchKey.Conjugate, False), _excluding(DispatchKey.Negative, False):
                result = func(*args, **kwargs)
            if func.overloadpacket is aten.lift_fresh:  # a Python value, as in t[[0, 1]] = 2
                return _put(result, None)
            placed = {t.untyped_storage()._cdata for t, place in given if place}
            for t in _tensors([result]):
                if torch._C._has_storage(t) and t.untyped_storage()._cdata not in placed:
                    _put(t, where)
            return result


class _Copy(torch.autograd.Function):
    """To another device. The gradient comes back."""

    @staticmethod
    def forward(ctx, tensor, place):
        ctx.origin = _place(tensor)
        return _put(tensor.clone(), place)

    @staticmethod
    def backward(ctx, gradient):
        return _Copy.apply(gradient, ctx.origin), None


def _moved(tensor, place):
    return tensor if place in (None, _place(tensor)) else _Copy.apply(tensor, place)


def _to(tensor, *args, copy=False, **kwargs):
    device, dtype, *_ = _parse_to(*args, **kwargs)
    return _moved(tensor.to(dtype or tensor.dtype, copy=copy), device and _named(device))


def _parse_to(*args, **kwargs):
    if args and isinstance(args[0], Tensor):
        args = _place(args[0]) or CPU, args[0].dtype
    return torch._C._nn._parse_to(*args, **kwargs)


def _numpy(tensor, *, force=False):
    if _place(tensor) == CUDA and not force:
        raise TypeError("can't convert cuda:0 device type tensor to numpy.")
    with _suspended():
        return (tensor.clone() if _place(tensor) == CUDA else tensor).numpy(force=force)


def _deepcopy(tensor, memo):
    with _suspended():
        return _put(tensor.__deepcopy__(memo), _place(tensor))


_PROPERTIES = {
    "device": lambda t: _place(t) or CPU,
    "is_cuda": lambda t: _place(t) == CUDA,
    "is_cpu": lambda t: _place(t) != CUDA,
}
_METHODS = {
    "cuda": lambda t, device=None: _moved(t, CUDA),
    "cpu": lambda t: _moved(t, CPU),
    "to": _to,
    "type_as": _to,
    "_parse_to": _parse_to,
    "numpy": _numpy,
    "__array__": lambda t, dtype=None: _numpy(t).__array__(dtype),
    "__deepcopy__": _deepcopy,
}


class _Interface(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name == "__get__":
            return _PROPERTIES.get(getattr(func.__self__, "__name__", ""), func)(*args)
        if name in _METHODS or name in ("device", "__set__"):
            return _METHODS.get(name, func)(*args, **kwargs)

        places = [_place(t) for t in _tensors((*args, *kwargs.values()))]
        asked = kwargs.get("device") or (_default_device() if func in _CONSTRUCTORS else None)
        if asked is not None:
            where, kwargs["device"] = _named(asked), CPU
        elif name.startswith("new_") or name.endswith("_like"):
            where = places[0]
        else:
            where = _common(places or [CPU])
        generator = kwargs.get("generator")
        if generator is not None and generator.device != (where or CPU):
            raise RuntimeError(f"Expected a generator on {where}, not {generator.device}.")

        result = func(*args, **kwargs)
        if name in ("as_tensor", "asarray"):  # these share memory where they can
            return _moved(result if _place(result) else _put(result, CPU), where)
        is_new = asked is not None or name in ("tensor", "new_tensor")
        for tensor in _tensors([result]):
            if is_new or _place(tensor) is None:
                _put(tensor, where)
        return result


class _AnyGenerator(type(torch.Generator)):
    def __instancecheck__(cls, value):
        return isinstance(value, cls.__base__)


class _Generator(torch.Generator, metaclass=_AnyGenerator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self._place = _named(device)

    @property
    def device(self):
        return self._place


@contextmanager
def _suspended():
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def _run_backward(*args, **kwargs):
    """A mode is off within a function that it intercepts, but backward passes need this one."""
    with _Interface():
        return torch.autograd.graph._engine_run_backward(*args, **kwargs)


def _interpreted_triton():
    from triton.language import zeros
    from triton.runtime.interpreter import InterpretedFunction

    from opgp.linalg.fused import _product

    return {
        "opgp.linalg.fused._product": InterpretedFunction(_product.fn),
        "triton.language.zeros": InterpretedFunction(zeros.fn),
        "torch.cuda.device_of": lambda tensor: _suspended(),  # it surrounds the launch
    }


@contextmanager
def stand_in():
    from_numpy = torch.from_numpy
    replacements = {
        "torch.Generator": _Generator,
        "torch.from_numpy": lambda array: _put(from_numpy(array), CPU),
        "torch.cuda.mem_get_info": lambda device=None: (MEMORY, MEMORY),
        "torch.cuda.memory_reserved": lambda device=None: 0,
        "torch.cuda.memory_allocated": lambda device=None: 0,
        "torch.autograd._engine_run_backward": _run_backward,
        # The default check compares the devices that the two modes see.
        "torch.utils.checkpoint._allowed_determinism_checks_to_fns": {"default": Tensor.size},
        **(_interpreted_triton() if find_spec("triton") else {}),
    }
    with ExitStack() as stack:
        for name, value in replacements.items():
            stack.enter_context(mock.patch(name, value))
        with _Rules(), _Interface():
            yield


@contextmanager
def default_device(device):
    torch.set_default_device(device)
    try:
        yield
    finally:
        torch.set_default_device(None)
