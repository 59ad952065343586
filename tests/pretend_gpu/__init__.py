"""A pretend H100 for the CPU build of torch, so that the CUDA path runs, with real values, where there is no GPU.

    python -m tests.pretend_gpu COMMAND ...

Tensors say "cuda" and live in host memory. Mixing devices fails as it does on a GPU, memory is counted and can run
out, DeepSpeed takes its CUDA accelerator, and Triton kernels run in Triton's interpreter. PRETEND_GPUS sets the
number of GPUs, of which a process can use one, and PRETEND_GIB their memory.

It cannot show a real kernel's rounding or speed, NCCL, races between streams, fragmentation, flash-attn, or the CUDA
kernels of bitsandbytes. It needs g++, and relies on internals of the torch and Triton in requirements.txt.
"""

import ctypes
import hashlib
import os
import subprocess
from importlib.util import find_spec
from pathlib import Path

_SOURCE = Path(__file__).with_name("device.cpp")
_BUILD = Path(__file__).parents[2] / "build" / "pretend_gpu"


def is_installed():
    return "PRETEND_GPUS" in os.environ


def library():
    """Compiles the device, once for each version of its source and of torch."""
    torch = Path(find_spec("torch").origin).parent
    digest = hashlib.sha256(_SOURCE.read_bytes() + (torch / "version.py").read_bytes() + bytes(torch)).hexdigest()
    target = _BUILD / f"device-{digest[:12]}.so"
    if not target.exists():
        _BUILD.mkdir(parents=True, exist_ok=True)
        staged = target.with_suffix(f".{os.getpid()}")
        headers = [f"-I{torch}/include", f"-I{torch}/include/torch/csrc/api/include"]
        libraries = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-ltorch_cpu", "-lc10"]
        compiler = ["g++", "-std=c++20", "-O1", "-w", "-shared", "-fPIC"]
        subprocess.run([*compiler, _SOURCE, *headers, *libraries, "-o", staged], check=True)
        staged.replace(target)
    return target


def install(interpret_triton=True):
    """Must come before torch is imported, which looks for CUDA's hooks only once."""
    os.environ.setdefault("PRETEND_GPUS", "1")
    os.environ["TRITON_INTERPRET"] = str(int(interpret_triton))
    # bitsandbytes would spend most of a test in compiling its plain torch operators.
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    device = ctypes.CDLL(library())
    from tests.pretend_gpu import cuda, interpreter, operators

    # In the interpreter every program of a grid costs milliseconds, and some grids follow the processor count.
    cuda.install(device, processors=4 if interpret_triton else 132)
    operators.install()
    if interpret_triton:
        interpreter.install()
