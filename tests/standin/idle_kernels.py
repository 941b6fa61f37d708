"""Lets torch's CUDA code run to its end on the stand-in, with kernels that do nothing. There is no way back."""

import ctypes
import os
import sys


def start():
    """Returns the function that counts the process's synchronising calls."""
    assert "torch" not in sys.modules, "torch has already loaded the real cuBLAS"
    os.environ["USE_PYTORCH_KERNEL_CACHE"] = "0"  # or the empty kernels would be saved for other programs
    standin = ctypes.CDLL("libcudart.so.13")
    ctypes.CDLL("libidle.so", ctypes.RTLD_GLOBAL)
    standin.standin_skip_kernels()

    import torch

    torch.backends.cudnn.enabled = False
    return standin.standin_synchronizations
