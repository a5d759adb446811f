"""What programs expect of any `torch.optim.Optimizer`."""

import copy
import io

import pytest
import torch
from inputs import calls_made
from tables import taking
from torch.optim import lr_scheduler

import fusegrad
from fusegrad.optim import LazyAdamW, RowwiseAdagrad

each_kind = pytest.mark.parametrize("kind", [LazyAdamW, RowwiseAdagrad])


def new_model(device="cpu", dtype=torch.float32, sparse=True):
    torch.manual_seed(0)
    layers = fusegrad.nn.Embedding(30, 8, sparse=sparse), torch.nn.Linear(8, 3)
    return torch.nn.Sequential(*layers).to(device, dtype)


def loss_of(model, batch):
    ids = (torch.arange(6, device=model[0].weight.device) * (batch + 2)) % 10 + batch
    return model(ids).float().sin().sum()


def train(model, optimizer, batches):
    for batch in batches:
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()


def everything(model, optimizer):
    return copy.deepcopy([dict(model.state_dict()), optimizer.state_dict()["state"]])


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def stored(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)


@each_kind
def test_three_steps_a_save_and_two_more_give_the_bits_of_five(device, kind):
    model = new_model(device, torch.bfloat16)
    optimizer = kind(model.parameters(), lr=0.01, weight_decay=0.1, seed=5)
    train(model, optimizer, range(3))
    saved = stored([model.state_dict(), optimizer.state_dict()])
    copies = copy.deepcopy((model, optimizer))
    train(model, optimizer, range(3, 5))

    later = new_model(device, torch.bfloat16)
    resumed = kind(later.parameters())
    later.load_state_dict(saved[0])
    resumed.load_state_dict(saved[1])
    dtypes = {each.dtype for state in resumed.state.values() for each in state.values()}
    assert dtypes == {torch.float32, torch.int64}
    for pair in ((later, resumed), copies):
        train(*pair, range(3, 5))
        assert_same_bits(everything(*pair), everything(model, optimizer))


def test_adamws_state_loads(device):
    models = [new_model(device, torch.float64, sparse=False) for _ in range(2)]
    theirs = torch.optim.AdamW(models[0].parameters(), lr=0.1, betas=(0.5, 0.8))
    train(models[0], theirs, range(2))
    ours = LazyAdamW(models[1].parameters())
    models[1].load_state_dict(models[0].state_dict())
    ours.load_state_dict(stored(theirs.state_dict()))
    for pair in zip(models, (theirs, ours), strict=True):
        train(*pair, range(2, 4))
    torch.testing.assert_close(*(each.state_dict() for each in models), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda each: torch.optim.AdamW(each, amsgrad=True), "amsgrad must be False, but is True"),
        (lambda each: torch.optim.AdamW(each, maximize=True), "maximize must be False"),
        (RowwiseAdagrad, r"state must have \['exp_avg_sq', 'exp_avg'\], but has \['sum', 'step'\]"),
        (lambda each: LazyAdamW([*each][::-1]), r"must have shape \[30, 8\], but has \[3\]"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_and_nothing_is_lost(make, message):
    model, other = new_model(), new_model(sparse=False)
    ours, theirs = LazyAdamW(model.parameters()), make(other.parameters())
    train(model, ours, [0])
    train(other, theirs, [0])
    before = everything(model, ours)
    with pytest.raises(ValueError, match=message):
        ours.load_state_dict(theirs.state_dict())
    assert_same_bits(everything(model, ours), before)


@each_kind
def test_hooks_see_plain_tensors(kind):
    model, seen = new_model(dtype=torch.bfloat16), []
    optimizer = kind(model.parameters())
    optimizer.register_step_post_hook(lambda *_: seen.append("step"))
    optimizer.register_load_state_dict_pre_hook(lambda _, x: seen.append(x["state"][0]["step"] + 1))
    optimizer.register_load_state_dict_post_hook(
        lambda own: seen.append(own.state[model[0].weight]["step"] + 2)
    )
    train(model, optimizer, [0])
    optimizer.load_state_dict(optimizer.state_dict())
    assert seen == ["step", 2, 3]


@each_kind
def test_groups_and_schedulers_set_each_steps_options(device, kind):
    model, twin = (new_model(device) for _ in range(2))
    optimizer = kind(model[0].parameters(), lr=0.5)
    rate = torch.tensor(0.25, device=device)
    optimizer.add_param_group({"params": model[1].parameters(), "lr": rate, "weight_decay": 0.5})
    schedule = lr_scheduler.ExponentialLR(optimizer, 0.5)
    apart = kind(twin[0].parameters(), lr=0.5), kind(twin[1].parameters(), 0.25, weight_decay=0.5)
    for batch in range(3):
        train(model, optimizer, [batch])
        schedule.step()
        twin.zero_grad()
        loss_of(twin, batch).backward()
        for each in apart:
            each.step()
            each.param_groups[0]["lr"] /= 2
    assert_same_bits(model.state_dict(), twin.state_dict())


@each_kind
@pytest.mark.parametrize("as_rate", [float, torch.tensor])
def test_a_schedule_may_round_to_just_below_zero(kind, as_rate):
    model = new_model()
    optimizer = kind(model.parameters(), as_rate(1e-3))
    schedule = lr_scheduler.LinearLR(optimizer, 0.1, 0.0, total_iters=10)
    for batch in range(10):
        train(model, optimizer, [batch])
        schedule.step()
    assert optimizer.param_groups[0]["lr"] < 0
    before = copy.deepcopy(model.state_dict())
    optimizer.load_state_dict(stored(optimizer.state_dict()))
    train(model, optimizer, [10])
    assert_same_bits(model.state_dict(), before)


def test_a_scheduler_may_cycle_the_momentum(device):
    models = [new_model(device, torch.float64, sparse=False) for _ in range(2)]
    for model, kind in zip(models, (LazyAdamW, torch.optim.AdamW), strict=True):
        optimizer = kind(model.parameters(), weight_decay=0.1)
        schedule = lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=8)
        for batch in range(4):
            train(model, optimizer, [batch])
            schedule.step()
    torch.testing.assert_close(*(each.state_dict() for each in models), rtol=1e-12, atol=1e-12)


@each_kind
def test_a_scaler_skips_the_step_after_an_infinity_in_another_layer(device, kind):
    model, twin = (new_model(device) for _ in range(2))
    optimizer, plain = kind(model.parameters()), kind(twin.parameters())
    scaler = torch.amp.GradScaler(device, init_scale=2**10)
    for batch in range(3):
        optimizer.zero_grad()
        scaler.scale(loss_of(model, batch)).backward()
        if batch == 1:
            model[1].bias.grad[0] = torch.inf
        else:
            train(twin, plain, [batch])
        scaler.step(optimizer)
        scaler.update()
        assert_same_bits(everything(model, optimizer), everything(twin, plain))
    assert scaler.get_scale() == 2**9


@each_kind
def test_closures_frozen_parameters_and_zeroed_gradients(device, kind):
    model = new_model(device)
    model[1].bias.requires_grad_(False)
    optimizer = kind(model.parameters(), weight_decay=0.5)

    def closure():
        (loss := loss_of(model, 0)).backward()
        return loss

    with torch.no_grad():
        assert loss_of(model, 0) == optimizer.step(closure)
    assert model[1].bias not in optimizer.state
    # A sparse gradient of zeros names no row.
    optimizer.zero_grad(set_to_none=False)
    before = model[0].weight.clone()
    optimizer.step()
    assert torch.equal(model[0].weight, before)


@each_kind
def test_autograd_notices_the_write(kind):
    weight = torch.ones(3, requires_grad=True)
    weight.grad, loss = torch.ones(3), weight.square().sum()
    kind([weight]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_parameters_that_share_memory_each_take_their_step(device):
    def stepped(kind, **options):
        torch.manual_seed(0)
        memory = torch.randn(9, 4, dtype=torch.float64, device=device)
        views = memory[:5].T, memory[:5], memory[5:], memory[3:7, ::2], memory[:0]
        tied = [torch.nn.Parameter(view) for view in views]
        for each in tied:
            each.grad = torch.randn_like(each)
        kind(tied, 0.1, weight_decay=0, **options).step()
        return memory

    expected = stepped(torch.optim.AdamW, foreach=False)
    torch.testing.assert_close(stepped(LazyAdamW), expected, rtol=1e-12, atol=1e-12)


def test_the_parts_of_a_flat_buffer_take_one_call(device):
    parts = [torch.nn.Parameter(part) for part in torch.ones(12, device=device).split(4)]
    for each in parts:
        each.grad = torch.ones_like(each)
    assert calls_made(LazyAdamW(parts).step).count("fusegrad::_optimizer_step") == 1


def test_a_compiled_step():
    model, twin = (new_model() for _ in range(2))
    optimizer, plain = LazyAdamW(model.parameters()), LazyAdamW(twin.parameters())
    torch.compiler.reset()
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    train(model, optimizer, range(2))
    train(twin, plain, range(2))
    assert_same_bits(everything(model, optimizer), everything(twin, plain))


@each_kind
def test_a_cuda_graph_replays_a_step(gpu, kind):
    tables = [torch.ones(50, 8, dtype=torch.bfloat16, device=gpu) for _ in range(2)]
    rate, ids = torch.tensor(0.01, device=gpu), torch.tensor([[3, 9, 3]], device=gpu)
    values = torch.randn(3, 8, dtype=torch.bfloat16, device=gpu)
    optimizers = [kind([each], lr=rate) for each in tables]
    for table, optimizer in zip(tables, optimizers, strict=True):
        table.grad = torch.ops.aten._sparse_coo_tensor_unsafe(ids, values, table.shape)
        optimizer.step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        optimizers[0].step()
    for _ in range(3):
        rate *= 2
        graph.replay()
        optimizers[1].step()
    assert_same_bits(
        *([each, *own.state[each].values()] for each, own in zip(tables, optimizers, strict=True))
    )


def test_the_hook_serves_the_devices_own_backend(device, tmp_path, monkeypatch):
    for name in ("GLOO", "NCCL"):
        monkeypatch.setenv(f"{name}_SOCKET_IFNAME", "lo")
    model, twin = (new_model(device) for _ in range(2))
    backend, store = "gloo" if device == "cpu" else "nccl", f"file://{tmp_path / 'store'}"
    torch.distributed.init_process_group(backend, store, rank=0, world_size=1)
    try:
        replicated = torch.nn.parallel.DistributedDataParallel(model)
        replicated.register_comm_hook(None, fusegrad.optim.sparse_allreduce_hook)
        for each in (replicated, twin):
            each(torch.tensor([4, 9, 4], device=device)).sin().sum().backward()
        assert_same_bits(*([each.grad for each in own.parameters()] for own in (model, twin)))
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": -1}, "lr must not be negative or NaN, but is -1"),
        ({"lr": torch.ones(2)}, "lr must have one element, but has 2"),
        ({"eps": torch.nan}, "eps must not be negative or NaN, but is nan"),
        ({"weight_decay": -0.5}, "weight_decay must not be negative or NaN, but is -0.5"),
        ({"betas": (0.9, 1)}, r"betas must be in \[0, 1\), but one is 1"),
        ({"betas": (0.9,)}, "betas must be two numbers"),
        ({"seed": 0.5}, "seed must be an integer, but is float"),
        ({"seed": 2**63}, "seed must fit in int64"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=f"LazyAdamW: {message}"):
        LazyAdamW([torch.ones(1)], **options)
    with pytest.raises(ValueError, match=f"LazyAdamW: {message}"):
        LazyAdamW([{"params": [torch.ones(1)], **options}])


@each_kind
@pytest.mark.parametrize("route", ["", "portable"])
@pytest.mark.parametrize("row", [-1, 4])
def test_a_row_outside_the_table_changes_nothing(kind, route, row):
    dense, table = torch.ones(2), torch.ones(4, 2)
    dense.grad = torch.ones(2)
    table.grad = torch.ops.aten._sparse_coo_tensor_unsafe(
        torch.tensor([[0, row]]), torch.ones(2, 2), table.shape
    )
    message = rf"{kind.__name__}: rows must be in \[0, 4\), but holds {row}"
    with taking(route), pytest.raises(IndexError, match=message):
        kind([dense, table]).step()
    assert dense.eq(1).all()
    assert table.eq(1).all()
