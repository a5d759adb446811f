"""Times a training step of unmodified models: as they are, patched, and under each backend."""

import argparse
import copy
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from dlrm import DENSE_FEATURES, DLRM, TABLES
from padded_hstu import ModelConfig, Recommender
from torch import Tensor, nn
from torch.optim import Optimizer

import fusegrad
from fusegrad._ops.embedding.bench import skewed_ids
from fusegrad.bench._timing import wall_times_us

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from hstu.memory import peak_growth

MODELS = ("hstu", "hstu-table-first", "gpt2", "bert", "llama", "llama-large", "dlrm")
WARM_UP_STEPS = 3


def with_liger(model: Any) -> Any:
    """It also changes the library's Llama for the rest of the process, so it runs in its own."""
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    apply_liger_kernel_to_llama(model=model)
    return model


CONTENDERS: dict[str, Callable[[Any], Any]] = {
    "eager": lambda model: model,
    "patched": fusegrad.patch,
    "inductor": torch.compile,
    "fusegrad": lambda model: torch.compile(model, backend="fusegrad"),
    "inductor+graphs": lambda model: torch.compile(model, mode="reduce-overhead"),
    "fusegrad+graphs": lambda model: torch.compile(
        model, backend="fusegrad", mode="reduce-overhead"
    ),
    "liger": with_liger,
}
# What each is compared with.
STOCK = {"patched": "eager", "fusegrad": "inductor", "fusegrad+graphs": "inductor+graphs"}
# Each contender's "ms" and, where it is measured, "gb".
Figures = dict[str, dict[str, float]]


class Task(NamedTuple):
    model: nn.Module
    loss: Callable[[Any], Tensor]


def hstu(name: str, batch: int | None, layers: int | None, dropout: bool) -> Task:
    """The shapes of MovieLens-20M, in float32. "hstu" normalises the gathered rows in its loss."""
    users, length, items, occurring, negatives = batch or 128, 200, 131_262, 26_744, 128
    config = ModelConfig(length, 256, layers or 4, heads=4, dropout=0.2 * dropout)
    ids = 1 + torch.randperm(items)[:occurring]
    history = ids[torch.randint(occurring, (users, length + 1))]
    times = (2 ** (20 * torch.rand(users, length))).long().cumsum(1)
    sampled = ids[torch.randint(occurring, (users, length, negatives))]
    inputs = history[:, :-1].contiguous(), times, history[:, 1:].contiguous(), sampled
    recommender = Recommender(items, config, table_first=name != "hstu")
    return Task(recommender, lambda model: model(*inputs))


def language_model(name: str, batch: int | None, layers: int | None, dropout: bool) -> Task:
    """Random weights in float32, under bfloat16 autocast."""
    import transformers

    depth = layers or 12
    if name == "gpt2":
        shape = batch or 16, 1024
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=depth))
    elif name == "bert":
        shape = batch or 64, 512
        model = transformers.BertForMaskedLM(transformers.BertConfig(num_hidden_layers=depth))
    else:
        shape = batch or 16, 1024
        sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16}
        model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(num_hidden_layers=depth, num_key_value_heads=4, **sizes)
        )
    model.config.use_cache = False
    tokens = torch.randint(model.config.vocab_size, shape)

    def loss(model: Any) -> Tensor:
        with torch.autocast(tokens.device.type, torch.bfloat16):
            return model(input_ids=tokens, labels=tokens).loss

    return Task(model.train(dropout), loss)


def large_llama(batch: int | None, layers: int | None) -> Task:
    """Half the layers of Llama 3.2 1B, with random weights in bfloat16. The head is its table."""
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=128_256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=layers or 8,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
        use_cache=False,
    )
    llama = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    tokens = torch.randint(config.vocab_size, (batch or 8, 2048))
    return Task(llama.train(), lambda model: model(input_ids=tokens, labels=tokens).loss)


def dlrm(batch: int | None, rows: int) -> Task:
    """In float32. A bag has 1 to 39 ids, with Zipf's frequencies."""
    samples, bags = batch or 8192, []
    for _ in range(TABLES):
        lengths = torch.randint(1, 40, (samples,))
        bags.append((skewed_ids("zipf", rows, int(lengths.sum())), lengths.cumsum(0) - lengths))
    inputs = torch.randn(samples, DENSE_FEATURES), bags, torch.randint(2, (samples,)).float()
    return Task(DLRM(rows), lambda model: model(*inputs))


def make_task(name: str, batch: int | None, layers: int | None, dropout: bool) -> Task:
    if name == "llama-large":
        return large_llama(batch, layers)
    return (hstu if name.startswith("hstu") else language_model)(name, batch, layers, dropout)


class Contender:
    def __init__(self, task: Task, prepare: Callable[[Any], Any]) -> None:
        self.model = copy.deepcopy(task.model)
        self._loss, self._prepared = task.loss, prepare(self.model)

    def step(self) -> Tensor:
        self.model.zero_grad()
        torch.compiler.cudagraph_mark_step_begin()
        loss = self._loss(self._prepared)
        loss.backward()
        return loss.detach()

    def peak_bytes(self, device: torch.device) -> int:
        self.model.zero_grad()
        weights = sum(each.nbytes for each in self.model.parameters())
        return weights + peak_growth(self.step, device)

    def results(self) -> tuple[Tensor, Tensor]:
        loss = self.step()
        gradients = [each.grad for each in self.model.parameters() if each.grad is not None]
        return loss, torch.cat([each.flatten() for each in gradients])


class Trainer(Contender):
    """Its step includes the optimiser's, on which the tables' kind of gradient bears."""

    def __init__(self, task: Task, key: str, sparse: bool) -> None:
        super().__init__(task, CONTENDERS[key])
        for table in self.model.modules():
            if isinstance(table, nn.EmbeddingBag):
                table.sparse = sparse
        parameters = list(self.model.parameters())
        if key in STOCK:
            self.optimizer: Optimizer = fusegrad.optim.RowwiseAdagrad(parameters)
        else:
            fused = not sparse and has_fused_adagrad(parameters[0].device)
            self.optimizer = torch.optim.Adagrad(parameters, fused=fused or None)

    def step(self) -> Tensor:
        loss = super().step()
        self.optimizer.step()
        return loss

    def peak_bytes(self, device: torch.device) -> int:
        state = [value for each in self.optimizer.state.values() for value in each.values()]
        return super().peak_bytes(device) + sum(t.nbytes for t in state if torch.is_tensor(t))


def has_fused_adagrad(device: torch.device) -> bool:
    parameter = torch.zeros(1, device=device, requires_grad=True)
    parameter.grad = torch.zeros_like(parameter)
    try:
        torch.optim.Adagrad([parameter], fused=True).step()
    except RuntimeError:
        return False
    return True


def trainers(task: Task, keys: Sequence[str]) -> dict[str, Contender]:
    """Each with dense and with sparse gradients."""
    return {
        key + " sparse" * sparse: Trainer(task, key, sparse)
        for key in keys
        for sparse in (False, True)
    }


def baseline(key: str, contenders: dict[str, Contender], times: dict[str, float]) -> str | None:
    """One of our trainers is held to the quickest of all PyTorch's."""
    if not isinstance(contenders[key], Trainer):
        return STOCK.get(key)
    stock = [each for each in times if each.split()[0] not in STOCK]
    return None if key in stock else min(stock, key=times.__getitem__, default=None)


def report(
    name: str, contenders: dict[str, Contender], device: torch.device, same: bool
) -> Figures:
    """With `same`, no dropout sets the contenders apart, so their results are compared."""
    times = wall_times_us({key: each.step for key, each in contenders.items()}, device)
    figures = {key: {"ms": times[key] / 1e3} for key in contenders}
    for key, each in contenders.items():
        memory = ""
        # The allocator's statistics miss what a CUDA graph replays.
        if "graphs" not in key:
            figures[key]["gb"] = each.peak_bytes(device) / 1e9
            memory = f"{figures[key]['gb']:.2f} GB"
        line = f"{name:17}{key:16}{times[key] / 1e3:9.2f} ms{memory:>11}"
        if (other := baseline(key, contenders, times)) in times:
            line += f"{times[other] / times[key]:7.3f}x {other}"
        if same and key != "eager" and "eager" in contenders:
            pairs = zip(each.results(), contenders["eager"].results(), strict=True)
            loss, gradient = ((ours - stock).norm() / stock.norm() for ours, stock in pairs)
            line += f"; differs from eager by {loss:.0e} in loss and {gradient:.0e} in gradient"
        print(line, flush=True)
    return figures


def main(argv: Sequence[str] | None = None) -> dict[str, Figures]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=MODELS)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS)[:4])
    parser.add_argument("--batch", type=int, help="sequences or samples in a step")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--rows", type=int, default=10**6, help="of each of the DLRM's tables")
    parser.add_argument("--no-dropout", action="store_true", help="and compare the results")
    options = parser.parse_args(argv)
    is_llama = all(name.startswith("llama") for name in options.models)
    if "liger" in options.contenders and (len(options.contenders) > 1 or not is_llama):
        parser.error("liger is for the Llamas, and must be the only contender of its process")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.set_float32_matmul_precision("high" if device.type == "cuda" else "highest")
    figures = {}
    for name in options.models:
        torch.compiler.reset()
        torch.manual_seed(0)
        if name == "dlrm":
            with device:
                task = dlrm(options.batch, options.rows)
            contenders = trainers(task, options.contenders)
        else:
            with device:
                task = make_task(name, options.batch, options.layers, not options.no_dropout)
            contenders = {key: Contender(task, CONTENDERS[key]) for key in options.contenders}
        for contender in contenders.values():
            for _ in range(WARM_UP_STEPS):
                contender.step()
        figures[name] = report(name, contenders, device, options.no_dropout and name != "dlrm")
    return figures


if __name__ == "__main__":
    main()
