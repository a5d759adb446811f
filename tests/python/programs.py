"""Writes random programs that are the backend's patterns, or miss them by a step."""

import random
from typing import NamedTuple

import torch
import torch.nn.functional as F


class Program(NamedTuple):
    source: str
    arguments: list
    # The narrowest that a step rounds to.
    dtype: torch.dtype
    dynamic: bool

    def function(self):
        scope = {"torch": torch, "F": F}
        exec(compile(self.source, "<program>", "exec"), scope)
        return scope["program"]


class _Writer:
    """Sizes are few and often equal, so that a wrong broadcast or order goes through unnoticed."""

    def __init__(self, seed, device):
        self.random, self.device = random.Random(seed), device
        self.generator = torch.Generator().manual_seed(seed)
        self.lines, self.arguments, self.results, self.values = [], {}, [], []
        # How often it leaves a pattern's path. The long ones would else never come out whole.
        self.slips = self.pick(0.15, 0.5, 1)
        self.dtype = self.pick(torch.float64, torch.float64, torch.float64, torch.float16)
        self.rows, self.width, self.count = (self.pick(1, 2, 4, 4, 4) for _ in range(3))
        # With a mask, the number of rows depends on data.
        self.kept = [True, False, *[True] * (self.rows - 1)] if self.chance(0.25) else None
        self.masks = []

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, probability):
        return self.random.random() < probability

    def slip(self, probability):
        return self.chance(probability * self.slips)

    def usually(self, usual, *misses):
        return self.pick(*misses) if self.slip(0.15) else usual

    def argument(self, value):
        name = f"a{len(self.arguments)}"
        is_tensor = torch.is_tensor(value)
        self.arguments[name] = value.to(self.device) if is_tensor else value
        return name

    def floats(self, *shape):
        values = torch.randn(shape, generator=self.generator, dtype=torch.float64)
        if self.dtype == torch.float16:
            values = values.to(self.pick(torch.float16, torch.float16, torch.float32))
        if len(shape) > 1 and self.slip(0.1):
            values = values.mT.contiguous().mT
        return self.argument(values.requires_grad_(self.chance(0.9)))

    def ids(self, *shape):
        return self.argument(torch.randint(5, shape, generator=self.generator))

    def batch(self, make, *shape):
        """A tensor with a row for each sample."""
        if self.kept is None:
            return make(self.rows, *shape)
        if not self.masks or self.chance(0.3):
            mask = self.argument(torch.tensor(self.kept))
            self.masks.append(self.pick(mask, self.name(f"{mask}.nonzero()[:, 0]")))
        return self.name(f"{make(len(self.kept), *shape)}[{self.pick(*self.masks)}]")

    def name(self, expression):
        self.lines.append(f"v{len(self.lines)} = {expression}")
        return f"v{len(self.lines) - 1}"

    def step(self, expression):
        """A value of a pattern, to which something may happen before the next step."""
        name = self.name(expression)
        if self.slip(0.02):
            self.lines[-1] = f"with torch.no_grad(): {self.lines[-1]}"
        self.values.append(name)
        if self.slip(0.12):
            name = self.name(self.detour().format(name))
        if self.slip(0.06):
            self.results.append(self.name(self.pick("{}", "{}.sin()", "{}.sum()").format(name)))
        if self.slip(0.06):
            write = self.pick("{}.mul_(1.5)", "{}[..., :1] += 1", "{}.detach().add_(0.5)")
            self.lines.append(write.format(self.pick(*self.values[-4:])))
        return name

    def detour(self):
        if self.dtype == torch.float16 and self.chance(0.7):
            return self.pick("{}.float()", "{}.half()", "{}.float().half()")
        if self.dtype != torch.float16 and self.chance(0.2):
            self.dtype = torch.float32
            return self.pick("{}.float().double()", "{}.float()")
        return self.pick(
            *("{}.double()", "{}.contiguous()", "{}.clone()", "{}.detach()", "{}.flip(-1)"),
            *("{}[None]", "{}[..., None]", "{}.unsqueeze(-2)", "{}.squeeze(0)", "{}[..., :1]"),
            *("{}.mT", "{}.transpose(0, -1)", "{0}.flatten().view_as({0})", "{}[:1]"),
            *("{0}.expand(2, *{0}.shape)", "{0}[..., :1].expand_as({0})", "{}.flatten(0, -2)"),
            *("{0}.reshape({0}.shape[::-1])", "{}.mul_(2)", "F.dropout({}, 0.5, False)"),
        )

    def matrix(self):
        if self.chance(0.12):
            return self.pick(self.norm, self.looked_up_rows, self.gate)()
        name = self.batch(self.floats, self.width)
        return self.step(f"{name}.sin()") if self.chance(0.5) else name

    def looked_up_rows(self):
        return self.lookup(self.floats(5, self.width), self.batch(self.ids))

    def parameter(self):
        if self.chance(0.15):
            return self.step(f"{self.floats(5)}[{self.ids(self.width)}]")
        shape = self.usually([self.width], [1], [], [1, self.width], [self.rows, 1], [2, 1, 1])
        return self.floats(*shape)

    def reduce(self, x, name="mean", options=""):
        dim = self.usually(self.pick(-1, 1, [-1]), 0, (0, 1))
        kept, dropped = f"{x}.{name}({dim}, keepdim=True{options})", f"{x}.{name}({dim}{options})"
        forms = [kept, kept, f"{dropped}[..., None]"]
        if name == "mean":
            count = self.usually(f"{x}.shape[-1]", f"{x}.shape[0]", 3)
            dtype = self.usually(None, "torch.int64")
            forms.append(f"{x}.sum({dim}, keepdim=True, dtype={dtype}) / {count}")
        return self.step(self.usually(self.pick(*forms), dropped, f"{dropped}[None]"))

    def norm(self, x=None, kinds=("rms_norm", "square", "centred")):
        x, eps = x or self.matrix(), self.pick(0.1, 0.1, self.argument(0.3))
        kind = self.pick("layer_norm", "groups", "centred", *kinds)
        if kind in ("layer_norm", "rms_norm"):
            shape = self.usually(f"{x}.shape[-1:]", f"{x}.shape[-2:]")
            y = self.step(f"F.{kind}({x}, {shape}, {self.pick(None, self.parameter())}, eps={eps})")
        elif kind == "groups":
            groups = self.pick(1, min(2, self.width))
            sizes = self.usually((-1, groups, self.width // groups), (-1, groups, 1), (1, -1, 2))
            y = self.step(f"F.group_norm({x}.view{sizes}, {groups}, eps={eps}).view_as({x})")
        else:
            scaled = self.step(f"{x} - {self.reduce(x)}") if kind == "centred" else x
            squared = self.usually(scaled, x, f"{x}.cos()")
            if kind == "centred" and self.chance(0.4):
                variance = self.reduce(x, "var", f", correction={self.usually(0, 0.5)}")
            else:
                variance = self.reduce(self.step(f"{squared} ** {self.usually(2, 4)}"))
            shifted = self.step(f"{variance} + {eps}")
            y = self.step(self.pick("{} * {}.rsqrt()", "{} / {}.sqrt()").format(scaled, shifted))
        for sign in self.pick("", "", "*", "*+", "+*"):
            y = self.step(self.binary(y, sign, self.parameter()))
        return y

    def binary(self, first, sign, second):
        if self.chance(0.1):
            return f"{first}.{'mul' if sign == '*' else 'add'}_({second})"
        return f" {sign} ".join(self.random.sample([first, second], 2))

    def gate(self):
        x, u = self.matrix(), self.usually(None, self.parameter()) or self.matrix()
        if self.chance(0.15):
            whole = self.step(f"F.silu({self.batch(self.floats, 2 * self.width)})")
            parts = self.name(f"{whole}.{self.pick('chunk(2, -1)', f'split({self.width}, 1)')}")
            u = self.step(f"{parts}[{self.pick(0, 1, -1)}]")
            self.results.append(self.name(f"{parts}[0].cos()"))
        factor = self.step(self.pick("{}", "F.silu({})", "{0} * {0}.sigmoid()").format(u))
        y = self.step(self.binary(self.norm(x, ["layer_norm"]), "*", factor))
        if self.chance(0.5):
            parts = self.pick([u, x, y], [factor, y], [x, y], [x, u, y], [y, u], [u, u, y])
            y = self.step(f"torch.cat([{', '.join(parts)}], {self.usually(-1, 0)})")
        # These ratios leave nothing to chance.
        return self.step(f"F.dropout({y}, {self.pick(0.0, 0.0, 0.0, 1.0)})")

    def norm_of_a_sum(self):
        x, residual = self.matrix(), self.usually(None, self.parameter()) or self.matrix()
        x = self.step(f"F.dropout({x}, 1.0)") if self.chance(0.2) else x
        total = self.step(self.binary(x, "+", residual))
        y = self.norm(total)
        self.results += self.pick([], [total])
        return y

    def unit(self, x):
        dim, order = self.usually(-1, 0, -2), self.usually(2, 1)
        length = f"{x}.norm({order}, {dim}, keepdim=True).clamp(min=0.7)"
        template = self.usually(x, self.floats(2, 1, self.count, self.width))
        forms = f"{x} / {length}", f"{x} / {length}.expand_as({template})"
        return self.step(self.pick(f"F.normalize({x}, {order}, {dim}, 0.7)", *forms))

    def lookup(self, table, ids, style=None):
        padding = self.pick(None, None, 1, -2)
        forms = (
            f"F.embedding({ids}, {table}, {padding})",
            f"F.embedding({ids}, {table})",
            f"{table}[{ids} - {self.pick(0, 3)}]",
            f"{table}.index_select(0, {ids}.flatten()).view(*{ids}.shape, {self.width})",
            f"F.embedding({ids}, {table}, scale_grad_by_freq=True)",
        )
        return self.step(self.pick(*forms) if style is None else self.usually(forms[style], *forms))

    def dots(self, query=None, table=None, ids=None, style=None, unit=None):
        query, table = query or self.matrix(), table or self.floats(5, self.width)
        unit = unit or self.pick("none", "none", "rows", "table")
        table = self.unit(table) if unit == "table" else table
        rows = self.lookup(table, ids or self.batch(self.ids, self.count), style)
        rows = self.unit(rows) if unit == "rows" else rows
        row = self.step(self.usually(f"{query}[:, None]", query, f"{query}[None]"))
        sizes = self.pick(f"-1, {rows}.shape[1], -1", "-1, 4, -1", "2, -1, -1, -1", "4, 4, -1")
        dim = self.usually(self.pick(-1, 2), 1, 0)
        equation = self.usually("td,tnd->tn", "td,tnd->nt", "nd,tnd->tn", "td,ntd->tn")
        return self.step(
            self.pick(
                f"({rows} * {row}).sum({dim})",
                f"({row}.expand({sizes}) * {rows}).sum({dim})",
                f"torch.linalg.vecdot({rows}, {row}.expand({sizes}), dim={dim})",
                f"torch.einsum('{equation}', {query}, {rows})",
                f"({row} @ {rows}.{self.usually('mT', 'flip(1).mT', 'clone()')})[:, 0]",
                f"({rows} @ {row}.mT).squeeze(-1)",
            )
        )

    def corrected(self, logits, ids, term):
        """After a log-Q term of the kind `term`, or one that only looks like it."""
        ids = self.usually(ids, f"{ids}.flip(-1)")
        return self.step(f"{logits} {term.format(ids)}") if term else logits

    def masked(self, logits, mask):
        fill = self.pick("-torch.inf", "-torch.inf", -3.0)
        return self.step(
            self.pick(
                f"{logits}.masked_fill({mask}, {fill})",
                f"torch.where({mask}, {fill}, {logits})",
                f"{logits}.where(~({mask}), {fill})",
                f"{logits} + ({mask}) * {self.pick(-2.0, -1e4)}",
                logits,
            )
        )

    def logits(self):
        query, table = self.matrix(), self.floats(5, self.width)
        positives, negatives = self.batch(self.ids), self.batch(self.ids, self.count)
        is_shared, own_ids = self.chance(0.3), self.name(f"{positives}[:, None]")
        negatives = self.ids(self.count) if is_shared else negatives
        column = self.usually(own_ids, f"{positives}[None]", f"{negatives}[..., :1]")
        mask = self.name(f"{negatives} {self.usually('==', '>')} {column}")
        unit = self.pick("none", "rows")
        scale = self.pick("/ 0.5", "* 2", f"/ {self.argument(0.7)}", f"* {self.floats()}", "* 1")
        term = self.pick("", "", f"- {self.floats(5)}.detach()[{{}}]", "+ ({} + 2).log()", "+ 1")
        if self.chance(0.5) and not is_shared:
            ids = self.name(f"torch.cat([{own_ids}, {negatives}], 1)")
            logits = self.step(f"{self.dots(query, table, ids, 1, unit)} {scale}")
            mask = f"F.pad({mask}, {self.usually((1, 0), (0, 1))})"
            return self.masked(self.corrected(logits, ids, term), mask)
        scaled = self.unit if unit == "rows" else str
        own = self.dots(query, table, own_ids, 1, unit)
        if self.chance(0.4):
            own = self.step(f"({query} * {scaled(self.matrix())}).sum(1, keepdim=True)")
        query = self.usually(query, f"{query}.flip(0)")
        if is_shared:
            others = self.step(f"{query} @ {scaled(self.lookup(table, negatives, 1))}.T")
        else:
            others = self.dots(query, table, negatives, 1, unit)
        others = self.masked(self.corrected(self.step(f"{others} {scale}"), negatives, term), mask)
        own = self.step(f"{own} {self.usually(scale, '* 3')}")
        own = self.corrected(own, own_ids, self.usually(term, ""))
        return self.step(f"torch.cat([{own}, {others}], -1)")

    def loss(self):
        logits = self.logits()
        first, dim = self.usually("[:, 0]", "[0]", "[:, :1]"), self.usually(-1, 0)
        zeros = f"{logits}.new_zeros({logits}.shape[0], dtype=torch.long)"
        ids = self.batch(self.ids)
        targets = self.pick(zeros, f"({ids} > 2) * -100", f"torch.where({ids} > 2, 1, 0)")
        losses = self.step(
            self.pick(
                f"-{logits}.log_softmax({dim}){first}",
                f"{logits}.logsumexp({dim}) - {logits}{first}",
                f"F.cross_entropy({logits}, {targets}, reduction='none')",
            )
        )
        weights = self.name(f"{self.batch(self.ids)} + 0.5")
        weights = self.usually(weights, f"{weights}[:, None]", f"{weights}[:1]")
        total = self.pick(f"{weights}.sum()", f"{weights}.sum().clamp(min=9)")
        mean = f"({losses} * {weights}).sum() / {total}"
        return self.name(self.pick(f"{losses}.mean()", mean, mean, f"{losses} * {weights}"))

    def slices(self):
        x = self.matrix()
        bounds = ("", "", 0, 1, 2, -1, -3, 9, f"{x}.shape[1] // 2", f"{x}.shape[0] - 1")
        if self.chance(0.2):
            bounds += (self.name(f"{self.argument(torch.tensor([1, 0]))}.sum().item()"),) * 3
        before = self.pick("", ":, ", "..., ")
        for _ in range(self.pick(2, 3, 5)):
            cut = f"{self.pick(*bounds)}:{self.pick(*bounds)}:{self.pick('', '', 2)}"
            view = self.usually(f"{x}[{before}{cut}]", f"{x}.narrow(1, 0, 1)", f"{x}[{cut}, :1]")
            self.results.append(self.name(f"{self.step(view)}.sin()"))
        return self.results.pop()

    def product(self):
        a, b = self.matrix(), self.step(self.floats(self.width, self.width))
        bias = self.parameter()
        forms = f"{a} @ {b}", f"F.linear({a}, {b}, {bias})", f"torch.addmm({bias}, {a}, {b})"
        return self.step(self.pick(*forms, f"{a}[:, None] @ {b}[None]", f"{a} @ {b}[0]"))

    def gradient(self):
        grad, ids = f"{self.matrix()}.detach()", self.batch(self.ids)
        sizes = f"[{grad}.shape[0], {self.usually(2 * self.width, 8)}]"
        calls = (
            f"embedding_dense_backward({grad}, {ids}, 5, {self.pick(-1, 2)}, False)",
            f"slice_backward({grad}, {sizes}, 1, {self.pick(0, 1)}, 8, 2)",
        )
        return self.step(f"torch.ops.aten.{self.pick(*calls)}")

    def write(self):
        patterns = (self.norm, self.gate, self.norm_of_a_sum, self.dots, self.loss) * 2
        result = self.pick(*patterns, self.loss, self.slices, self.product, self.gradient)()
        # These tell a result's layout, and whether it may be written to.
        ending = self.pick("{}", "{}", "{}", "{}.view(-1)", "{}.mul_(2)").format(result)
        lines = [*self.lines, f"return [{', '.join([ending, *self.results])}]"]
        if self.dtype == torch.float16 and self.chance(0.5):
            autocast = f"with torch.autocast('{self.device}', torch.float16):"
            lines = [autocast, *(f"    {line}" for line in lines)]
        source = "\n    ".join([f"def program({', '.join(self.arguments)}):", *lines])
        return Program(source, list(self.arguments.values()), self.dtype, self.chance(0.15))


def random_program(seed, device):
    """It may well be one that PyTorch rejects."""
    return _Writer(seed, device).write()
