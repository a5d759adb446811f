"""`fusegrad.optim`'s arithmetic, against the formulas in float64."""

import copy

import oracle
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from inputs import LAYOUTS
from tables import SKEWS, random_ids, taking

import fusegrad
from fusegrad._core.torch_private import stored_values
from fusegrad.optim import LazyAdamW, RowwiseAdagrad, clip_grad_norm_

OPTIONS = {
    LazyAdamW: {"lr": 0.1, "betas": (0.7, 0.9), "eps": 0.05, "weight_decay": 0.3},
    RowwiseAdagrad: {"lr": 0.1, "eps": 0.05, "weight_decay": 0.3},
}
each_kind = pytest.mark.parametrize("kind", OPTIONS)
each_route = pytest.mark.parametrize("route", ["", "portable"])


def sparse(ids, values, rows):
    shape = rows, *values.shape[1:]
    return torch.ops.aten._sparse_coo_tensor_unsafe(ids[None], values, shape)


def stepped(kind, weight, state, grad):
    """The weight and the state after a step, in float64."""
    lr, eps, decay = (OPTIONS[kind][name] for name in ("lr", "eps", "weight_decay"))
    w, g = torch.atleast_1d(weight.detach().double(), grad.double().to_dense())
    named = torch.full((len(w),), not grad.is_sparse, device=w.device)
    if grad.is_sparse:
        named[grad.coalesce().indices()[0]] = True
    by_row = [len(w)] + [1] * (w.dim() - 1)
    old = {name: each.double() for name, each in state.items()}
    if kind is LazyAdamW:
        (beta1, beta2), t = OPTIONS[kind]["betas"], old.get("step", 0) + 1
        m = beta1 * old.get("exp_avg", 0) + (1 - beta1) * g
        v = beta2 * old.get("exp_avg_sq", 0) + (1 - beta2) * g * g
        new = {"exp_avg": m, "exp_avg_sq": v}
        change = m / (1 - beta1**t) / ((v / (1 - beta2**t)).sqrt() + eps)
        new = {
            n: x.where(named.view(by_row), old.get(n, 0)).view(weight.shape) for n, x in new.items()
        }
    else:
        new = {"sum": old.get("sum", 0) + (g * g)[..., None].flatten(1).mean(1)}
        change = g / (new["sum"].sqrt().view(by_row) + eps)
    w = torch.where(named.view(by_row), (1 - lr * decay) * w - lr * change, w)
    return w.view(weight.shape), new, named


def assert_step(optimizer):
    """Takes one, and holds each parameter to the formula."""
    kind, parameters = type(optimizer), optimizer.param_groups[0]["params"]
    before = copy.deepcopy(
        [(each, each.grad, optimizer.state.get(each, {})) for each in parameters]
    )
    optimizer.step()
    for each, (old, grad, state) in zip(parameters, before, strict=True):
        weight, expected, named = stepped(kind, old, state, grad)
        for name, values in expected.items():
            assert optimizer.state[each][name].dtype == oracle.wide(each.dtype)
            oracle.assert_rounded(optimizer.state[each][name], values, name)
        # A 16-bit element takes either neighbour.
        info, slack = torch.finfo(each.dtype), 32 * torch.finfo(oracle.wide(each.dtype)).eps
        torch.testing.assert_close(each.detach().double(), weight, rtol=info.eps, atol=slack)
        assert torch.equal(torch.atleast_1d(each)[~named], torch.atleast_1d(old)[~named])
        assert torch.equal(stored_values(each.grad), stored_values(grad))


def draw_gradient(data, parameter):
    forms = ["dense", "repeating", "coalesced", "elements"] if parameter.dim() else ["dense"]
    form = data.draw(st.sampled_from(forms))
    if form == "dense":
        return torch.randn_like(parameter)
    if form == "elements":
        return (torch.randn_like(parameter) * (torch.rand_like(parameter) < 0.1)).to_sparse()
    count, skew = data.draw(st.sampled_from([0, 1, 9, 40])), data.draw(st.sampled_from(SKEWS))
    ids = random_ids((count,), len(parameter), parameter.device, skew)
    # Eighths, whose sums are exact in any order and any dtype.
    values = torch.randint(-6, 7, (count, *parameter.shape[1:])).to(parameter) / 8
    grad = sparse(ids, values, len(parameter))
    return grad.coalesce() if form == "coalesced" else grad


@each_kind
@settings(max_examples=50)
@given(data=st.data())
def test_steps_follow_the_formula(device, kind, data):
    shapes = st.sampled_from([(), (7,), (1, 1), (30, 5), (12, 64), (9, 3, 4), (3, 1030), (40, 260)])
    layouts = st.sampled_from(["contiguous", "offset", "column slice", "reversed dims"])
    parameters = []
    for shape in data.draw(st.lists(shapes, min_size=1, max_size=3)):
        values = torch.randn(shape, device=device).to(data.draw(st.sampled_from(oracle.FLOATS)))
        parameters.append(
            torch.nn.Parameter(LAYOUTS[data.draw(layouts)](values) if shape else values)
        )
    optimizer = kind(parameters, **OPTIONS[kind])
    with taking(data.draw(st.sampled_from(["", "portable", "isa=baseline", "isa=avx2"]))):
        for _ in range(3):
            for each in parameters:
                each.grad = draw_gradient(data, each)
            assert_step(optimizer)


@each_kind
def test_many_parameters_and_long_ones(device, kind):
    shapes = [(3, 4)] * 70 + [(700, 100), (2, 40_001), (70_001,)]
    parameters = [torch.nn.Parameter(torch.randn(shape, device=device)) for shape in shapes]
    for each in parameters:
        each.grad = torch.randn_like(each)
    ids = random_ids((9000,), 700, device, "zipf")
    parameters[70].grad = sparse(ids, torch.randint(-6, 7, (9000, 100), device=device) / 8, 700)
    assert_step(kind(parameters, **OPTIONS[kind]))


@each_kind
@each_route
def test_empty_parameters_take_a_step(device, kind, route):
    parameters = [torch.nn.Parameter(torch.ones(n, 3 - n, device=device)) for n in (0, 3)]
    optimizer = kind(parameters)
    for make in (torch.ones_like, lambda each: torch.ones_like(each).to_sparse(1)):
        for each in parameters:
            each.grad = make(each)
        with taking(route):
            optimizer.step()
    assert [int(optimizer.state[each]["step"]) for each in parameters] == [2, 2]


@each_route
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_dense_gradients_give_adamw(device, route, dtype):
    ours = [torch.randn(shape, dtype=dtype, device=device) for shape in ((5, 3), (4,), ())]
    theirs = copy.deepcopy(ours)
    options = OPTIONS[LazyAdamW]
    optimizers = LazyAdamW(ours, **options), torch.optim.AdamW(theirs, **options)
    for _ in range(4):
        for own, other in zip(ours, theirs, strict=True):
            own.grad = other.grad = torch.randn_like(own)
        with taking(route):
            for each in optimizers:
                each.step()
    torch.testing.assert_close(ours, theirs, rtol=1e-12, atol=1e-12)


@each_route
def test_without_momentum_a_small_gradient_survives_a_large_one(device, route):
    weight = torch.nn.Parameter(torch.zeros(40, device=device))
    optimizer = LazyAdamW([weight], betas=(0.0, 0.5))
    for size in (1.0, 1e-9):
        weight.grad = torch.full_like(weight, size)
        with taking(route):
            optimizer.step()
    assert torch.equal(optimizer.state[weight]["exp_avg"], weight.grad)


def test_a_float32_gradient_of_a_16_bit_table_is_not_narrowed(device):
    table = torch.nn.Parameter(torch.ones(4, 8, dtype=torch.bfloat16, device=device))
    table.grad_dtype = torch.float32
    table.grad = torch.randn(4, 8, device=device)
    assert_step(LazyAdamW([table], **OPTIONS[LazyAdamW]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_4096_steps_of_2_to_the_minus_12_add_one(device, dtype):
    table = torch.ones(8, 64, dtype=dtype, device=device)
    table.grad = torch.full_like(table, -1).to_sparse(1)
    optimizer = LazyAdamW([table], lr=2**-12)
    for _ in range(4096):
        optimizer.step()
    assert abs(table.double().mean() - 2) < 0.02
    # Each element takes a walk of its own, whose steps are independent.
    spacing = torch.finfo(dtype).eps
    assert 0.7 < table.double().std() / (spacing - 2**-12) ** 0.5 < 1.4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_rounding_depends_on_the_seed_the_parameter_and_the_place_alone(device, dtype):
    def rounded(on=device, route="", seed=0, rows=slice(None)):
        start = torch.tensor([1, -1.5, 0, 2**-16, torch.inf], dtype=dtype, device=on)
        tables = [start.repeat(40, 7) for _ in range(2)]
        for table in tables:
            table.grad = torch.zeros_like(table)
            table.grad[rows] = -1
            table.grad = table.grad.to_sparse(1)
        # Each adds `lr` exactly.
        for lr in (2**-12, 2**-26):
            with taking(route):
                RowwiseAdagrad(tables, lr=lr, eps=0, seed=seed).step()
        return torch.stack(tables).cpu()

    state, expected = torch.get_rng_state(), rounded("cpu")
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(rounded(), expected)
    assert torch.equal(rounded(route="portable"), expected)
    assert torch.equal(rounded(rows=slice(5, None, 3))[:, 5::3], expected[:, 5::3])
    assert not torch.equal(*expected)
    assert not torch.equal(rounded(seed=-(2**40)), expected)
    assert torch.equal(rounded(seed=-(2**40), route="portable"), rounded(seed=-(2**40)))


@each_kind
def test_the_same_bits_at_any_thread_count(kind):
    start, ids = torch.randn(3000, 40).bfloat16(), random_ids((50_000,), 3000, skew="zipf")
    grad = sparse(ids, torch.randn(50_000, 40).bfloat16(), 3000)

    def step():
        table = start.clone()
        table.grad = grad
        optimizer = kind([table])
        optimizer.step()
        return [table, *optimizer.state[table].values()]

    oracle.assert_same_bits_at_any_thread_count(step)


@each_kind
def test_two_micro_batches_and_two_uses_make_one_update(device, kind):
    table = fusegrad.nn.Embedding(50, 8, sparse=True, device=device, dtype=torch.float64)
    twin = table.weight.detach().clone().requires_grad_()
    batches = random_ids((2, 4, 5), 30, device)
    batches[1, 0, 0] = batches[0, 0, 0]
    for ids in batches:
        rest = ids[:, 1], ids[:, 2:]
        fusegrad.sampled_softmax_loss(table(ids[:, 0]), table.weight, *rest, sparse=True).backward()
        oracle.sampled_softmax_loss(twin[ids[:, 0]], twin, *rest).backward()
    torch.testing.assert_close(table.weight.grad.to_dense(), twin.grad)
    assert torch.equal(table.weight.grad.coalesce().indices()[0], batches.unique())
    assert_step(kind(table.parameters(), **OPTIONS[kind]))


@each_kind
def test_pytorchs_own_sparse_modules(device, kind):
    table = torch.nn.Embedding(20, 8, padding_idx=3, sparse=True, device=device)
    bags = torch.nn.EmbeddingBag(20, 8, sparse=True, device=device)
    ids = torch.tensor([[1, 3, 1], [7, 1, 19]], device=device)
    (table(ids).sum() + bags(ids).sin().sum()).backward()
    assert not table.weight.grad.is_coalesced()
    assert_step(kind([table.weight, bags.weight], **OPTIONS[kind]))


@pytest.mark.parametrize(("norm_type", "foreach"), [(1, False), (2, True), (torch.inf, None)])
@pytest.mark.parametrize("max_norm", [0.5, 1e4])
def test_clipping_takes_the_norm_of_all_the_summed_gradients(device, norm_type, foreach, max_norm):
    tables = [torch.nn.Embedding(9, 4, sparse=True, device=device) for _ in range(3)]
    head, ids = torch.nn.Linear(4, 2, device=device), torch.tensor([2, 5, 2, 2], device=device)
    # The first two gradients share their values' memory, and the third has no rows.
    (head(tables[0](ids) + tables[1](ids)).square().sum() + tables[2](ids[:0]).sum()).backward()
    ours = [*(each.weight for each in tables), *head.parameters()]
    theirs = [each.detach().double() for each in ours]
    for own, other in zip(ours, theirs, strict=True):
        other.grad = own.grad.double().to_dense()
    norm = clip_grad_norm_(iter([*ours, torch.ones(1)]), max_norm, norm_type, foreach=foreach)
    oracle.assert_rounded(norm, torch.nn.utils.clip_grad_norm_(theirs, max_norm, norm_type))
    for own, other in zip(ours, theirs, strict=True):
        oracle.assert_rounded(own.grad.to_dense(), other.grad)
    assert ours[0].grad.indices().tolist() == [[2, 5]]


@pytest.mark.parametrize("route", ["", "portable"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_chance_does_not_round_a_weight_to_infinity(device, route, dtype):
    info = torch.finfo(dtype)
    weight = torch.full((5000,), info.max, dtype=dtype, device=device, requires_grad=True)
    weight.grad = -torch.ones_like(weight)
    with taking(route):
        LazyAdamW([weight], lr=info.max * info.eps / 8).step()
    assert (weight == info.max).all()


def test_a_very_long_rows_sum_does_not_drift(device):
    weight = torch.zeros(1, 2**22, device=device, requires_grad=True)
    weight.grad = torch.full_like(weight, 0.1)
    optimizer = RowwiseAdagrad([weight])
    optimizer.step()
    expected = weight.grad[:, 0].double().square()
    torch.testing.assert_close(optimizer.state[weight]["sum"].double(), expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("norm_type", [1, 2, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64], ids=str)
def test_a_long_gradients_norm_is_the_same_at_any_thread_count(norm_type, dtype):
    weight = torch.zeros(1001, 3001, dtype=dtype, requires_grad=True)
    weight.grad = torch.randn_like(weight)
    oracle.assert_same_bits_at_any_thread_count(lambda: [clip_grad_norm_(weight, 1e30, norm_type)])
    expected = torch.linalg.vector_norm(weight.grad.to(torch.complex128), norm_type)
    norm = clip_grad_norm_(weight, 1e30, norm_type)
    assert norm.dtype == dtype.to_real()
    oracle.assert_rounded(norm, expected)


def test_clipping_refuses_what_it_cannot_do():
    table = torch.ones(3, 2)
    table.grad = sparse(torch.tensor([1]), torch.tensor([[torch.inf, 1]]), 3)
    with pytest.raises(RuntimeError, match="non-finite"):
        clip_grad_norm_(table, 1, error_if_nonfinite=True)
    with pytest.raises(ValueError, match="norm_type must be positive, but is -1"):
        clip_grad_norm_(table, 1, -1)
    with pytest.raises(ValueError, match="max_norm must not be negative"):
        clip_grad_norm_(table, -1)
    assert table.grad.to_dense()[1].tolist() == [torch.inf, 1]
    assert clip_grad_norm_([], 1) == 0
