"""Binds the CUDA driver's functions. They release the GIL, since nearly any may have to wait.

The driver is the one CUDA library that torch and CuPy share, and loading it starts nothing.
"""

import ctypes
import functools
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

OUT_OF_MEMORY, ALREADY_MAPPED, NOT_READY = 2, 208, 600


class IpcHandle(ctypes.Structure):
    _fields_ = (("raw", ctypes.c_ubyte * 64),)


_ADDRESS = _HANDLE = c_uint64  # a handle is a context, stream, event, module or function
_INT, _OUT = POINTER(c_int), POINTER(c_uint64)
_ARGUMENTS: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuDriverGetVersion": (_INT,),
    "cuGetErrorName": (c_int, POINTER(c_char_p)),
    "cuDeviceGetCount": (_INT,),
    "cuDeviceGetUuid_v2": (c_void_p, c_int),
    "cuDeviceCanAccessPeer": (_INT, c_int, c_int),
    "cuDevicePrimaryCtxGetState": (c_int, _INT, _INT),
    "cuDevicePrimaryCtxRetain": (_OUT, c_int),
    "cuCtxGetCurrent": (_OUT,),
    "cuCtxSetCurrent": (_HANDLE,),
    "cuCtxSynchronize": (),
    "cuCtxEnablePeerAccess": (_HANDLE, c_uint),
    "cuThreadExchangeStreamCaptureMode": (_INT,),
    "cuStreamCreate": (_OUT, c_uint),
    "cuStreamQuery": (_HANDLE,),
    "cuEventCreate": (_OUT, c_uint),
    "cuEventRecord": (_HANDLE, _HANDLE),
    "cuEventQuery": (_HANDLE,),
    "cuEventSynchronize": (_HANDLE,),
    "cuEventDestroy_v2": (_HANDLE,),
    "cuMemcpyAsync": (_ADDRESS, _ADDRESS, c_size_t, _HANDLE),
    "cuModuleLoadData": (_OUT, c_char_p),
    "cuModuleGetFunction": (_OUT, _HANDLE, c_char_p),
    "cuLaunchKernel": (_HANDLE, *[c_uint] * 7, _HANDLE, c_void_p, c_void_p),
    "cuMemAlloc_v2": (_OUT, c_size_t),
    "cuMemFree_v2": (_ADDRESS,),
    "cuMemHostRegister_v2": (_ADDRESS, c_size_t, c_uint),
    "cuMemHostUnregister": (_ADDRESS,),
    "cuMemGetAddressRange_v2": (_OUT, _OUT, _ADDRESS),
    "cuPointerGetAttribute": (_OUT, c_int, _ADDRESS),
    "cuIpcGetMemHandle": (POINTER(IpcHandle), _ADDRESS),
    "cuIpcOpenMemHandle_v2": (_OUT, IpcHandle, c_uint),
    "cuIpcCloseMemHandle": (_ADDRESS,),
    "cuMemRetainAllocationHandle": (_OUT, _ADDRESS),
    "cuMemGetAllocationPropertiesFromHandle": (c_void_p, _HANDLE),
    "cuMemExportToShareableHandle": (_INT, _HANDLE, c_int, c_uint64),
    "cuMemImportFromShareableHandle": (_OUT, c_uint64, c_int),
    "cuMemRelease": (_HANDLE,),
    "cuMemAddressReserve": (_OUT, c_size_t, c_size_t, _ADDRESS, c_uint64),
    "cuMemAddressFree": (_ADDRESS, c_size_t),
    "cuMemMap": (_ADDRESS, c_size_t, c_size_t, _HANDLE, c_uint64),
    "cuMemUnmap": (_ADDRESS, c_size_t),
    "cuMemSetAccess": (_ADDRESS, c_size_t, c_void_p, c_size_t),
}
# These only look at the thread's own state, and another thread that got the GIL would delay ours.
_KEEP_THE_GIL = "cuDeviceGetCount", "cuCtxGetCurrent", "cuThreadExchangeStreamCaptureMode"


class CudaError(RuntimeError):
    def __init__(self, code: int) -> None:
        library().cuGetErrorName(code, name := c_char_p())
        super().__init__((name.value or b"CUDA error %d" % code).decode())
        self.code = code


@functools.cache
def library() -> Any:
    """Load libcuda, or return None where there is none. Each function returns 0 or an error."""
    try:
        loaded = ctypes.CDLL("libcuda.so.1")
        for name in _KEEP_THE_GIL:
            setattr(loaded, name, getattr(ctypes.PyDLL("libcuda.so.1"), name))
        for name, arguments in _ARGUMENTS.items():
            getattr(loaded, name).argtypes = arguments
    except (OSError, AttributeError):
        return None
    return loaded


def check(code: int) -> None:
    if code:
        raise CudaError(code)


def value_of(function: Any, *arguments: object) -> int:
    """Call a function whose first parameter takes its 64-bit answer."""
    if code := function(answer := c_uint64(), *arguments):
        raise CudaError(code)
    return answer.value
