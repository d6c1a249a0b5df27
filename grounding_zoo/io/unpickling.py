"""An unpickler that imports nothing, and calls only the data constructors in this module."""

import codecs
import pickle
import sys
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import PurePosixPath, PureWindowsPath
from types import SimpleNamespace
from typing import IO, Any, Self

import numpy as np
import torch
from numpy._core import multiarray
from torch import Tensor


class UnsafeGlobalError(pickle.UnpicklingError):
    """The pickle needs a class or function that is not a known data constructor."""

    def __init__(self, global_name: str) -> None:
        super().__init__(f"it refers to {global_name}, which could run code, and only plain data is loaded")


class SkippedObject:
    """An inert placeholder for an instance of the class ``global_name``. It discards all arguments and state."""

    global_name = ""
    allows_call = True

    def __new__(cls, *_: Any, **__: Any) -> Self:
        return super().__new__(cls)

    def __init__(self, *_: Any) -> None:
        # The REDUCE opcode calls the global and arrives here. NEWOBJ calls only __new__.
        if not self.allows_call:
            raise UnsafeGlobalError(self.global_name)

    def __call__(self, *_: Any) -> Self:
        return self

    def __setstate__(self, state: Any) -> None:
        pass

    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def append(self, item: Any) -> None:
        pass

    def extend(self, items: Any) -> None:
        pass


class _Dtype:
    """Replaces ``numpy.dtype``, whose object dtypes would make NumPy read the file's bytes as pointers."""

    def __init__(self, code: str, *_: Any) -> None:
        self.numpy_dtype = np.dtype(str(code))
        if self.numpy_dtype.kind not in "biufcSU":
            raise UnsafeGlobalError(f"numpy.{self.numpy_dtype.type.__name__}")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.numpy_dtype = self.numpy_dtype.newbyteorder(state[1])


class _Array(np.ndarray):
    """Replaces ``numpy.ndarray``. It is empty until ``__setstate__`` fills it, with a validated dtype."""

    def __new__(cls, *_: Any) -> Self:
        return np.empty(0).view(cls)

    def __setstate__(self, state: Any) -> None:
        version, shape, dtype, is_fortran, content = state
        super().__setstate__((version, shape, dtype.numpy_dtype, is_fortran, content))


def _rebuild_scalar(dtype: _Dtype, content: bytes) -> Any:
    return multiarray.scalar(dtype.numpy_dtype, content)


def _rebuild_array(buffer: Any, dtype: _Dtype, shape: Any, order: Any, axis_order: Any = None) -> np.ndarray:
    """Rebuild a protocol 5 array. It copies ``buffer``, which later opcodes could resize."""
    values = np.frombuffer(buffer, dtype.numpy_dtype).copy()
    if order == "K":
        return values.reshape(shape).transpose(axis_order)
    return values.reshape(shape, order=order)


def _rebuild_tensor(storage: Tensor, offset: int, size: Sequence[int], stride: Sequence[int], *_: Any) -> Tensor:
    """View a flat tensor. ``as_strided`` checks the view against the bounds of the storage."""
    return storage.as_strided(size, stride, int(storage.storage_offset()) + offset).detach()


def _rebuild_untyped_tensor(
    storage: Tensor, offset: int, size: Any, stride: Any, _requires_grad: bool, _hooks: Any, dtype: torch.dtype, *_: Any
) -> Tensor:
    return _rebuild_tensor(storage.view(dtype), offset, size, stride)


_STORAGE_TYPES = ("Bool", "Short", "Int", "Long", "BFloat16", "Half", "Float", "Double")
_NUMPY_MODULES = ("numpy.core", "numpy._core")

# The BUILD opcode can set attributes on any global. Each of these is immutable, or has a __setstate__ that prevents it.
_CONSTANTS: dict[str, Any] = {
    "argparse.Namespace": SimpleNamespace,
    "types.SimpleNamespace": SimpleNamespace,
    "builtins.complex": complex,
    "builtins.frozenset": frozenset,
    "builtins.set": set,
    "collections.OrderedDict": OrderedDict,
    "numpy.dtype": _Dtype,
    "numpy.ndarray": _Array,
    **{f"{module}.multiarray._reconstruct": _Array for module in _NUMPY_MODULES},
    "torch.Tensor": None,  # an argument that _rebuild_from_type_v2 ignores
    "torch.Size": torch.Size,
    "torch.device": torch.device,
    **{str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)},
    **{f"torch.{name}Storage": getattr(torch, name.lower()) for name in _STORAGE_TYPES},
    "torch.ByteStorage": torch.uint8,
    "torch.CharStorage": torch.int8,
    "torch.ComplexFloatStorage": torch.complex64,
    "torch.ComplexDoubleStorage": torch.complex128,
    "torch.storage.UntypedStorage": torch.uint8,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "_codecs.encode": lambda text, encoding: codecs.latin_1_encode(text)[0],  # bytes, under protocol 2
    "builtins.bytes": lambda: b"",
    "builtins.bytearray": lambda content=b"": bytearray(memoryview(content)),
    "collections.Counter": Counter,
    "collections.defaultdict": lambda *_: {},
    **{f"{module}.multiarray.scalar": _rebuild_scalar for module in _NUMPY_MODULES},
    **{f"{module}.numeric._frombuffer": _rebuild_array for module in _NUMPY_MODULES},
    **{
        f"{module}.{name}": pure_path
        for module in ("pathlib", "pathlib._local")
        for pure_path in (PurePosixPath, PureWindowsPath)
        for name in (pure_path.__name__, pure_path.__name__.removeprefix("Pure"))
    },
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, tensor_type, arguments, state: rebuild(*arguments),
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": lambda data, *_: data,
    "torch._utils._rebuild_device_tensor_from_numpy": lambda data, *_: torch.from_numpy(np.array(data)),
    "torch._utils._rebuild_parameter": lambda data, *_: data,
    "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
    "torch._utils._rebuild_tensor": _rebuild_tensor,
    "torch._utils._rebuild_tensor_v2": _rebuild_tensor,
    "torch._utils._rebuild_tensor_v3": _rebuild_untyped_tensor,
}
_PYTHON_2_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}

# Metadata calls these parts of the standard library. A call to any other part, such as os.system, marks the file as
# malicious. Safety does not depend on this list, because a skipped global is never imported.
_METADATA_PREFIXES = (
    *("argparse.", "array.", "collections.", "copyreg.", "datetime.", "decimal.", "enum.", "fractions.", "functools."),
    *("logging.getLogger", "_operator.getitem", "operator.getitem", "random.", "re.", "time.struct_time", "typing."),
    *("uuid.", "zoneinfo.", "builtins.getattr", "builtins.range", "builtins.xrange", "builtins.slice"),
    *("builtins.type", "types.GenericAlias"),
)


class DataUnpickler(pickle.Unpickler):
    """Unpickle containers, paths, NumPy arrays and tensors.

    Args:
        file: The stream, positioned at the start of a pickle.
        skip_objects: Replace objects of other classes with ``SkippedObject``. If False, they raise
            ``UnsafeGlobalError``.
        encoding: The encoding of Python 2 strings.
    """

    def __init__(self, file: IO[bytes], skip_objects: bool = False, encoding: str = "utf-8") -> None:
        super().__init__(file, encoding=encoding, errors="replace")
        self.skip_objects = skip_objects

    def find_class(self, module: str, name: str) -> Any:
        module = _PYTHON_2_MODULES.get(module, module)
        global_name = f"{module}.{name}"
        if global_name in _CONSTANTS:
            return _CONSTANTS[global_name]
        if global_name in _FUNCTIONS:
            return partial(_FUNCTIONS[global_name])  # a new object, so that BUILD cannot modify the function
        if not self.skip_objects:
            raise UnsafeGlobalError(global_name)
        is_standard_library = module.partition(".")[0] in sys.stdlib_module_names - {"__main__"}
        allows_call = not is_standard_library or global_name.startswith(_METADATA_PREFIXES)
        return type("SkippedObject", (SkippedObject,), {"global_name": global_name, "allows_call": allows_call})
