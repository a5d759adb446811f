"""Every operator under threads, streams, CUDA graphs and a full allocator."""

import contextlib
import gc
from concurrent.futures import ThreadPoolExecutor

import torch
from samples import Step, assert_same_bits

from ops import SAMPLES, each_sample


def test_threads_on_streams_of_their_own(device):
    def work(_):
        stream = torch.cuda.Stream() if device == "cuda" else None
        with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
            steps = [Step(sample, device) for sample in SAMPLES]
            return [[each.cpu() for step in steps for each in step()] for _ in range(3)]

    expected = work(None)
    with ThreadPoolExecutor(4) as pool:
        assert_same_bits(list(pool.map(work, range(4))), [expected] * 4)


@each_sample
def test_a_cuda_graph_follows_new_values(gpu, sample):
    # Capture refuses any wait, and misses work that is not on the current stream.
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        step = Step(sample, gpu, torch.bfloat16)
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


@each_sample
def test_each_allocation_may_fail(gpu, sample):
    step = Step(sample, gpu)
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
