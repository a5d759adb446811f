"""Every operator under threads, streams, CUDA graphs, a full allocator and many steps."""

import contextlib
import ctypes
import gc
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from every_call import CASES, Step, assert_same_bits, each_case

STEPS = int(os.environ.get("FUSEGRAD_TEST_STEPS", "200"))


def test_threads_on_streams_of_their_own(device):
    def work(_):
        stream = torch.cuda.Stream() if device == "cuda" else None
        with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
            steps = [Step(name, device) for name in CASES]
            return [[each.cpu() for step in steps for each in step()] for _ in range(3)]

    expected = work(None)
    with ThreadPoolExecutor(4) as pool:
        assert_same_bits(list(pool.map(work, range(4))), [expected] * 4)


@each_case
def test_a_cuda_graph_follows_new_values(gpu, name):
    # Capture refuses any wait, and misses work that is not on the current stream.
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        step = Step(name, gpu, torch.bfloat16)
        step()
        with torch.cuda.graph(graph, stream=stream):
            captured = step()
        for _ in range(3):
            for tensor in filter(torch.is_floating_point, step.tensors):
                tensor.detach().uniform_(0.5, 2)
            graph.replay()
            assert_same_bits(captured, step())


@contextlib.contextmanager
def full_allocator(gpu):
    """Yields the smallest blocks, which hold all the memory that PyTorch may have."""
    gc.collect()
    torch.cuda.empty_cache()
    blocks = [torch.empty(512, dtype=torch.uint8, device=gpu)]
    torch.cuda.set_per_process_memory_fraction(0.0)
    try:
        with contextlib.suppress(torch.OutOfMemoryError):
            while True:
                blocks.append(torch.empty_like(blocks[0]))
        yield blocks
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@each_case
def test_each_allocation_may_fail(gpu, name):
    step = Step(name, gpu)
    expected, actual, failures = [each.cpu() for each in step()], None, 0
    with full_allocator(gpu) as blocks:
        while actual is None and blocks:
            try:
                actual = step()
            except torch.OutOfMemoryError:
                failures += 1
                del blocks[-1 - failures // 32 :]
    assert failures > 0
    assert_same_bits([each.cpu() for each in actual or step()], expected)


class MallocInfo(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]


def memory_in_use():
    """Bytes from malloc, Python's objects, and bytes of the GPU."""
    library = ctypes.CDLL(None)
    if not hasattr(library, "mallinfo2"):
        pytest.skip("needs glibc 2.33")
    library.mallinfo2.restype = MallocInfo
    counts = library.mallinfo2().counts
    return counts[4] + counts[7], sys.getallocatedblocks(), torch.cuda.memory_allocated()


@pytest.mark.endurance
@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith("nn.")])
def test_memory_stays_flat(device, name):
    step = Step(name, device)
    # Caches fill at first, and the GPU driver's take some thousand launches.
    count = STEPS if device == "cpu" else max(STEPS, 3000)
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
        heap, objects, on_gpu = (b - a for a, b in zip(before, memory_in_use(), strict=True))
    finally:
        gc.enable()
    # Less than the smallest block, or one object, for each step.
    assert heap < 32 * count
    assert objects < count
    # Autograd's thread may still hold the last step's tensors.
    assert on_gpu <= 16 * 512
