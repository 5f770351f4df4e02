"""What keeps the server's forks safe and cheap."""

import functools
import shutil
import subprocess
import sys

import pytest
import torch

from pytest_ckpt.compat.cuda import is_driver_initialized
from pytest_ckpt.workers.preloading import get_ahead

# Answers as driver 580 does on an H100: CUDA_ERROR_NOT_INITIALIZED until cuInit.
DRIVER = """
static int status = 3;
int cuInit(unsigned flags) { return status = 0; }
int cuCtxGetCurrent(void **context) { return status; }
"""
ASKS = """
import ctypes, sys
from pytest_ckpt.compat.cuda import is_driver_initialized
print(is_driver_initialized())
driver = ctypes.CDLL(sys.argv[1])
print(is_driver_initialized())
driver.cuInit(0)
print(is_driver_initialized())
"""


@pytest.mark.skipif(not shutil.which("cc") or sys.platform != "linux", reason="needs Linux and a C compiler")
def test_the_driver_counts_once_it_is_initialized_and_not_before(tmp_path):
    library = tmp_path / "libcuda.so.1"
    compiler = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library, "-xc", "-"]
    subprocess.run(compiler, input=DRIVER, text=True, check=True)
    answers = subprocess.check_output([sys.executable, "-c", ASKS, library], text=True)
    assert answers.split() == ["False", "False", "True"]


def test_where_there_is_a_gpu_no_step_that_initializes_cuda_is_taken(ckpt_run):
    def taken():
        torch.cuda.is_available = lambda: True
        done = []

        def initialize():
            done.append("culprit")
            # Not torch's own flag: its CUDA builds ignore that in a fork of a process that found no GPU.
            torch.cuda.is_initialized = lambda: True

        steps = [(name, functools.partial(done.append, name)) for name in ("before", "kin", "after")]
        get_ahead([steps[0], ("kin", initialize), *steps[1:]])
        return done, is_driver_initialized()

    assert ckpt_run(taken).values == [(["before", "after"], False)]


def test_listing_the_types_imports_no_model():
    script = (
        "import sys; from pytest_ckpt.zoo.catalog import model_types; assert 'llama' in model_types();"
        "print([name for name in sys.modules if name.endswith(('modeling_llama', 'modeling_bert'))])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
