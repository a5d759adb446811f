"""Many steps of every operator leave no memory behind."""

import ctypes
import gc
import multiprocessing
import os
import sys
import weakref
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from samples import Step

from ops import FUNCTIONS, each_function

STEPS = int(os.environ.get("FUSEGRAD_TEST_STEPS", "200"))
LIBC = ctypes.CDLL(None)


class MallocInfo(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]


def memory_in_use():
    """Bytes from malloc, Python's objects, and bytes of the GPU."""
    LIBC.mallinfo2.restype = MallocInfo
    counts = LIBC.mallinfo2().counts
    return counts[4] + counts[7], sys.getallocatedblocks(), torch.cuda.memory_allocated()


def growth(index, device, count):
    step = Step(FUNCTIONS[index], device)
    # Without the collector, a reference cycle shows as a leak.
    gc.disable()
    try:
        # Python keeps up to 2,000 freed tuples of each length.
        spare = [(None,) * length for length in range(1, 21) for _ in range(2000)]
        spare.clear()
        for _ in range(2):
            before = memory_in_use()
            for _ in range(count):
                step()
        return [b - a for a, b in zip(before, memory_in_use(), strict=True)]
    finally:
        gc.enable()


@pytest.fixture(scope="module")
def new_process():
    """Once a test has profiled the GPU, CUPTI may keep 24 bytes for each later kernel launch."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, initializer=torch.set_num_threads, initargs=(1,)) as pool:
        yield pool


@pytest.mark.endurance
@pytest.mark.skipif(not hasattr(LIBC, "mallinfo2"), reason="needs glibc 2.33")
@each_function
def test_memory_stays_flat(new_process, device, sample):
    # Caches fill at first, and the GPU driver's take some thousand launches.
    count = STEPS if device == "cpu" else max(STEPS, 3000)
    heap, objects, on_gpu = new_process.submit(
        growth, FUNCTIONS.index(sample), device, count
    ).result()
    # Less than the smallest block, or one object, for each step.
    assert heap < 32 * count
    assert objects < count
    # Autograd's thread may still hold the last step's tensors.
    assert on_gpu <= 16 * 512


@each_function
def test_outputs_are_freed_without_the_garbage_collector(device, sample):
    step = Step(sample, device)
    outputs = [weakref.ref(each) for each in step.ours(*step.tensors)]
    assert all(output() is None for output in outputs)
