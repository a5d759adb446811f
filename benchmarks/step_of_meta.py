"""Times a training step of the unmodified research models of generative-recommenders.

The step is their trainer's, with the sampled softmax loss and fused AdamW, in float32 with TF32.
The sizes are those of their MovieLens-20M configuration, and the batches are generated.
"""

import argparse
import contextlib
import gc
import importlib
import itertools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from fbgemm_stand_ins import provide_fbgemm
from torch import Tensor

import fusegrad
from fusegrad.bench._timing import wall_times_us

# With "+sizes", Dynamo captures sizes that depend on data, and the graph has no breaks.
CONTENDERS = ("eager", "patched", "inductor", "inductor+sizes", "fusegrad", "fusegrad+sizes")
BATCHES, DROPOUT, TEMPERATURE = 8, 0.2, 0.05


class Sizes(NamedTuple):
    users: int = 128
    history: int = 200
    spare: int = 11
    width: int = 256
    layers: int = 4
    heads: int = 4
    items: int = 131_262
    occurring: int = 26_744
    negatives: int = 128


def _research(path: str) -> Any:
    return importlib.import_module(f"generative_recommenders.research.{path}")


def _sequential(name: str) -> Any:
    return _research(f"modeling.sequential.{name}")


def encoder_of(kind: str, sizes: Sizes) -> Any:
    positions = _sequential("input_features_preprocessors")
    similarity = _research("rails.similarities.dot_product_similarity_fn").DotProductSimilarity()
    parts = {
        "embedding_module": _sequential("embedding_modules").LocalEmbeddingModule(
            sizes.items, sizes.width
        ),
        "similarity_module": similarity,
        "input_features_preproc_module": (
            positions.LearnablePositionalEmbeddingInputFeaturesPreprocessor(
                sizes.history + sizes.spare, sizes.width, DROPOUT
            )
        ),
        "output_postproc_module": _sequential("output_postprocessors").L2NormEmbeddingPostprocessor(
            sizes.width
        ),
    }
    shape = sizes.history, sizes.spare, sizes.width, sizes.layers, sizes.heads
    if kind == "sasrec":
        return _sequential("sasrec").SASRec(*shape, sizes.width, "relu", DROPOUT, **parts)
    head = sizes.width // sizes.heads
    layer = head, head, "rel_bias", "uvqk", "silu", DROPOUT, 0.0
    return _sequential("hstu").HSTU(*shape, *layer, **parts)


def batch_of(sizes: Sizes, occurring: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Lengths with MovieLens-20M's quartiles, ids by Zipf's law, and times that come in bursts."""
    shape = sizes.users, sizes.history + sizes.spare
    events = 18 + torch.empty(sizes.users).log_normal_(3.89, 1.58)
    lengths = (events * sizes.history / 200).clamp(2, sizes.history).long()
    # A user's last event is only a target.
    is_event = torch.arange(shape[1]) <= lengths[:, None]
    odds = (100.0 + torch.arange(len(occurring))) ** -1.4
    ids = occurring[odds.multinomial(shape[0] * shape[1], replacement=True)].view(shape)
    gaps = torch.empty(shape).log_normal_(2.5, 2.0) + 3e6 * torch.empty(shape).bernoulli_(0.03)
    return lengths, ids * is_event, (10**9 + gaps.long().cumsum(1)) * is_event


def make_step(kind: str, contender: str, sizes: Sizes, device: str) -> Callable[[], Tensor]:
    torch.manual_seed(0)
    occurring = 1 + torch.randperm(sizes.items)[: sizes.occurring]
    batches = [[each.to(device) for each in batch_of(sizes, occurring)] for _ in range(BATCHES)]
    with contextlib.redirect_stdout(None):
        model = encoder_of(kind, sizes).to(device)
    sampler = _sequential("autoregressive_losses").LocalNegativesSampler(
        sizes.items, model._embedding_module._item_emb, occurring.tolist(), True, 1e-6
    )
    sampler.to(device)
    loss = _sequential("losses.sampled_softmax").SampledSoftmaxLoss(
        sizes.negatives, TEMPERATURE, model
    )

    def forward(lengths: Tensor, ids: Tensor, times: Tensor) -> Tensor:
        rows, targets = model.get_item_embeddings(ids), ids[:, 1:]
        encoded = model(lengths, ids, rows, {"timestamps": times})
        weights = (targets != 0).float()
        return loss(lengths, encoded[:, :-1], targets, rows[:, 1:], weights, sampler)[0]

    run: Callable[..., Tensor] = forward
    if contender == "patched":
        fusegrad.patch(model)
        fusegrad.patch(loss)
    elif contender != "eager":
        backend, _, captures = contender.partition("+")
        torch._dynamo.config.capture_dynamic_output_shape_ops = bool(captures)
        torch._dynamo.config.capture_scalar_outputs = bool(captures)
        run = torch.compile(forward, backend=backend)
    optimiser = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98), weight_decay=0, fused=True)
    turns = itertools.cycle(batches)

    def step() -> Tensor:
        optimiser.zero_grad()
        value = run(*next(turns))
        value.backward()
        optimiser.step()
        return value

    return step


def measure(kind: str, contender: str, sizes: Sizes, device: torch.device) -> dict[str, float]:
    """Wall milliseconds and, on a GPU, peak gigabytes."""
    on_gpu = device.type == "cuda"
    torch.set_float32_matmul_precision("high" if on_gpu else "highest")
    provide_fbgemm()
    torch.compiler.reset()
    gc.collect()
    others = torch.cuda.memory_allocated()
    step = make_step(kind, contender, sizes, device.type)
    for _ in range(2 * BATCHES):
        step()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    found = {"ms": wall_times_us({"step": step}, device, 3 * BATCHES)["step"] / 1e3}
    return found | {"gb": (torch.cuda.max_memory_allocated() - others) / 1e9} if on_gpu else found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("contender", choices=CONTENDERS)
    parser.add_argument("--model", choices=["hstu", "sasrec"], default="hstu")
    for name, default in Sizes._field_defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    sys.path.insert(0, str(options.checkout))
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    sizes = Sizes(*[getattr(options, name) for name in Sizes._fields])
    found = measure(options.model, options.contender, sizes, device)
    figures = f"{found['ms']:.2f} ms" + (f", {found['gb']:.2f} GB" if "gb" in found else "")
    print(f"{options.model} {options.contender}: {figures}, with {provide_fbgemm()}")


if __name__ == "__main__":
    main()
