"""What a random case must satisfy."""

import contextlib
import functools

import torch
from torch.utils._pytree import tree_map_only

from fusegrad._core.torch_private import stored_values

from .bounds import shares_of_bounds
from .case import copied_to, draw_incoming, run_formula, run_ours, storage_of
from .draws import SMALL


def configure():
    """For a process that runs nothing else."""
    torch.set_num_threads(1)
    # Otherwise cuBLAS may round the parts of a split sum to 16 bits.
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False


class Runs:
    """Runs a case on fresh copies of its tensors, with the same incoming gradients each time."""

    def __init__(self, case, draw):
        self.case, self.draw, self.incoming = case, draw, None
        self._move = functools.partial(copied_to, draw.device)

    def _incoming_for(self, outputs):
        self.incoming = self.incoming or draw_incoming(self.draw, outputs)
        return tree_map_only(torch.Tensor, self._move, self.incoming)

    def __call__(self):
        """The results, and the tensors that the call was handed."""
        moved = self.case.converted(self._move)
        step = run_ours(moved, self.draw.device, self._incoming_for)
        return step.results, [*moved.tensors, *step.incoming]


def on_host(groups, device):
    """With one wait for the GPU, since each is slow where other processes share it."""

    def copy(tensor):
        if tensor.is_sparse:
            return tensor.cpu()
        return tensor.resolve_conj().contiguous().to("cpu", non_blocking=True)

    copies = tree_map_only(torch.Tensor, copy, groups)
    if device == "cuda":
        torch.cuda.synchronize()
    return copies


@contextlib.contextmanager
def _threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _bits(tensor):
    if tensor.is_sparse:
        return torch.cat([_bits(tensor._indices()), _bits(stored_values(tensor))])
    packed = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)
    return storage_of(packed)


def check(case, draw):
    runs = Runs(case, draw)
    most_threads = 3 if draw.device == "cpu" and draw.budget > SMALL else 1
    with _threads(most_threads if case.sums_in_blas else 1):
        first, handed = runs()
    with _threads(most_threads):
        second, _ = runs()
    before, after = (
        [storage_of(each) for each in tensors if each is not None]
        for tensors in ([*case.tensors, *runs.incoming], handed)
    )
    first, second, after = on_host([first, second, after], draw.device)
    for index, pair in enumerate(zip(first, second, strict=True)):
        assert torch.equal(*map(_bits, pair)), f"result {index} has other bits the second time"
    for index, pair in enumerate(zip(before, after, strict=True)):
        assert case.writes or torch.equal(*pair), f"tensor {index} was written to"

    actual = [each.to_dense() for each in first]
    shares = shares_of_bounds(case, actual, lambda: run_formula(case, actual, runs.incoming))
    worst = max(shares)
    index = shares.index(worst)
    assert worst <= 1, (
        f"result {index} is off by {worst:.3g} times its bound, "
        f"and reaches {actual[index].abs().max().item():.3g}"
    )
