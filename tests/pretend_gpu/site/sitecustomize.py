import os

from tests import pretend_gpu

if os.getenv("CUDA_VISIBLE_DEVICES") != "":
    pretend_gpu.install()
