"""With this folder on its path, a process gets the stand-in when it loads CUDA's driver."""

import ctypes


class _Loader:
    def __new__(cls, name, *args, **kwargs):
        return __import__("libcuda") if name == "libcuda.so.1" else super().__new__(cls)


ctypes.CDLL = type("CDLL", (_Loader, ctypes.CDLL), {})
ctypes.PyDLL = type("PyDLL", (_Loader, ctypes.PyDLL), {})
