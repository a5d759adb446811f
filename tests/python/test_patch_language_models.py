"""`patch` puts `gated`, `rope` and `linear_cross_entropy` into the models of `transformers`."""

import copy
import sys

import pytest
import torch
from language_models import ALL_THREE, LOSS, decoder, fused_in, tokens, training_step
from patching import patched_copy, saved_and_loaded

import fusegrad

# Each family's settings, and what it gets.
FAMILIES = {
    "Llama": ({"tie_word_embeddings": True}, ALL_THREE),
    "Mistral": ({}, ALL_THREE),
    "Qwen2": ({}, ALL_THREE),
    "Qwen3": ({}, ALL_THREE),
    "Gemma2": ({"final_logit_softcapping": 2.0}, ALL_THREE),
    "GPT2": ({}, {LOSS}),
    "Cohere": ({"logit_scale": 0.3}, {"gated", LOSS}),
    "Granite": ({"logits_scaling": 4.0}, ALL_THREE),
    "Phi": ({}, {"rope", LOSS}),
    "Phi3": ({"partial_rotary_factor": 0.5}, ALL_THREE),
    "GPTNeoX": ({}, {"rope", LOSS}),
    "Glm": ({}, {"gated", LOSS}),
    "Mixtral": ({"output_router_logits": True, "router_aux_loss_coef": 0.5}, {"rope", LOSS}),
}


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=2e-5)


def assert_trains_alike(ours, theirs, expected=ALL_THREE, **more):
    steps = []
    assert fused_in(lambda: steps.append(training_step(ours, **more))) == expected
    assert_same(steps[0], training_step(theirs, **more))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_trains_as_before_and_as_explained(device, family):
    settings, expected = FAMILIES[family]
    theirs = decoder(family, **settings).to(device).train()
    ours = patched_copy(theirs)
    report = fusegrad.explain_patch(theirs)
    assert set(report.replaced) & ALL_THREE == expected
    assert fusegrad.explain_patch(ours) == report
    assert_trains_alike(ours, theirs, expected)


@pytest.mark.parametrize(
    ("family", "operator", "source", "words"),
    [
        ("Cohere", "rope", "model.layers.0.self_attn", "torch.stack"),
        ("Glm", "rope", "model.layers.0.self_attn", "repeat_interleave"),
        ("Mixtral", "gated", "model.layers.0.mlp.experts", "one argument"),
    ],
)
def test_the_report_says_what_differs(family, operator, source, words):
    left = fusegrad.explain_patch(decoder(family)).left_alone
    assert [(f.source, words in f.reason) for f in left if f.operator == operator] == [
        (source, True)
    ]


@pytest.fixture
def llama(device):
    return decoder("Llama").to(device).train()


@pytest.mark.parametrize("family", ["Llama", "Gemma2"])
@pytest.mark.parametrize("autocasts", [False, True])
def test_16_bits_are_no_less_accurate(device, family, autocasts):
    exact = decoder(family).to(device, torch.bfloat16).double()
    theirs = copy.deepcopy(exact).to(torch.float32 if autocasts else torch.bfloat16)
    ours = patched_copy(theirs)

    def gradient(model):
        with torch.autocast(device, torch.bfloat16, autocasts and model is not exact):
            output = model(**tokens(device))
        parts = torch.autograd.grad(output.loss, list(model.parameters()))
        return torch.cat([each.flatten() for each in parts]), output.loss.dtype, output.logits.dtype

    assert fused_in(lambda: gradient(ours)) == ALL_THREE
    (right, *_), (before, *dtypes), (after, *our_dtypes) = map(gradient, (exact, theirs, ours))
    assert our_dtypes == dtypes
    assert (after - right).norm() < 1.5 * (before - right).norm()


def test_nothing_of_the_logits_size_is_made(device):
    model = fusegrad.patch(decoder("Gemma2").to(device))
    assert training_step(model)[2].buffer.values is None


@pytest.mark.parametrize(("length", "is_fused"), [(7, False), (8, True)])
def test_few_rows_of_a_large_head_stay_pytorchs(monkeypatch, length, is_fused):
    monkeypatch.setattr("fusegrad._layers.logits._LARGE_WEIGHT", 0)
    model, ids = fusegrad.patch(decoder("Llama")), torch.randint(32, (1, length))
    assert (LOSS in fused_in(lambda: model(ids, labels=ids))) == is_fused


def test_the_logits_outlast_the_optimisers_step(llama):
    expected = training_step(llama)[2]
    logits = training_step(fusegrad.patch(llama))[2]
    torch.optim.AdamW(llama.parameters(), lr=0.5, fused=True).step()
    assert isinstance(logits, torch.Tensor)
    assert_same(logits, expected)


def test_a_loss_outside_the_model_is_fused(llama, device):
    def loss(model):
        ids = tokens(device)["input_ids"]
        logits = model(ids).logits[:, :-1].float()
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())

    ours = patched_copy(llama)
    assert fused_in(lambda: loss(ours)) == ALL_THREE
    assert_same(loss(ours), loss(llama))


def test_a_count_of_items_divides_the_sum(llama):
    assert_trains_alike(patched_copy(llama), llama, num_items_in_batch=40)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpoints(llama, use_reentrant):
    ours = patched_copy(llama)
    ours.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    assert_trains_alike(ours, llama, use_cache=False)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation(llama, device, cache):
    def generated(model):
        options = {"max_new_tokens": 4, "cache_implementation": cache, "disable_compile": True}
        ids = tokens(device)["input_ids"]
        output = model.generate(ids, return_dict_in_generate=True, output_logits=True, **options)
        return output.sequences, output.logits

    ours = patched_copy(llama.eval())
    assert fused_in(lambda: generated(ours)) == {"gated", "rope"}
    assert_same(generated(ours), generated(llama))


def test_copies_stay_patched_and_unpatch_restores_all(llama):
    ours = patched_copy(llama)
    assert ours.state_dict().keys() == llama.state_dict().keys()
    for twin in (copy.deepcopy(ours), saved_and_loaded(ours)):
        assert_trains_alike(twin, llama)
        fusegrad.unpatch(twin)
        for after, before in zip(twin.modules(), llama.modules(), strict=True):
            assert type(after) is type(before)
            assert not [name for name in vars(after) if "fusegrad" in name]
        assert_trains_alike(twin, llama, set())


def test_a_hook_on_the_head_sees_and_changes_the_logits(llama):
    llama.lm_head.register_forward_hook(lambda module, args, logits: logits.clamp(max=1))
    assert_trains_alike(patched_copy(llama), llama, {"gated", "rope"})


def test_a_mode_sees_pytorchs_operators(llama):
    ours = patched_copy(llama)
    with torch.overrides.BaseTorchFunctionMode():
        assert fused_in(lambda: training_step(ours)) == set()


def test_a_patched_model_compiles_whole():
    theirs = decoder("Llama")
    ours = torch.compile(patched_copy(theirs), backend="eager", fullgraph=True)
    assert_same(ours(**tokens()).loss, theirs(**tokens()).loss)


def test_a_helper_that_is_replaced_later_is_obeyed(llama, monkeypatch):
    ours = patched_copy(llama)
    assert_trains_alike(ours, llama)
    monkeypatch.setattr(sys.modules[type(llama).__module__], "rotate_half", lambda x: x.flip(-1))
    assert_trains_alike(ours, llama, {"gated", LOSS})


@pytest.mark.parametrize("is_patched_first", [False, True])
@pytest.mark.parametrize("adapts_head", [False, True])
def test_lora(llama, is_patched_first, adapts_head):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(0)
        names = ["q_proj", "gate_proj", "up_proj", "down_proj"] + ["lm_head"] * adapts_head
        config = peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=2,
            target_modules=names,
            lora_dropout=0.2,
            init_lora_weights=False,
        )
        return peft.get_peft_model(model, config)

    ours = copy.deepcopy(llama)
    ours = adapted(fusegrad.patch(ours)) if is_patched_first else fusegrad.patch(adapted(ours))
    expected = ALL_THREE - {LOSS} if adapts_head else ALL_THREE
    assert set(fusegrad.explain_patch(ours).replaced) & ALL_THREE == expected
    assert_trains_alike(ours, adapted(llama), expected)


@pytest.mark.parametrize("is_mixed", [False, True])
def test_trainer(tmp_path, monkeypatch, is_mixed):
    pytest.importorskip("accelerate")
    transformers = pytest.importorskip("transformers")
    from accelerate.state import AcceleratorState

    batch = tokens()
    # Samples differ in their counts of labels, which accumulation must weigh.
    batch["labels"][0, :5] = -100
    samples = [{name: each[row % 3] for name, each in batch.items()} for row in range(12)]
    kept = []

    def run(model):
        AcceleratorState._reset_state(reset_partial_state=True)
        settings = transformers.TrainingArguments(
            tmp_path,
            use_cpu=True,
            bf16=is_mixed,
            max_steps=3,
            learning_rate=1e-2,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(
            model,
            settings,
            train_dataset=samples,
            eval_dataset=samples,
            compute_metrics=lambda each: {"spread": float(each.predictions.std())},
        )
        kept.clear()
        hook = model.register_forward_hook(lambda _, args, output: kept.append(output.logits))
        loss = trainer.train().training_loss
        hook.remove()
        metrics = trainer.evaluate()
        return loss, metrics["eval_loss"], metrics["eval_spread"]

    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16" if is_mixed else "no")
    theirs = decoder("Llama")
    ours = patched_copy(theirs)
    assert run(theirs) == pytest.approx(run(ours), rel=1e-2 if is_mixed else 1e-4)
    AcceleratorState._reset_state(reset_partial_state=True)
    assert [(each.dtype, each.buffer.values) for each in kept] == [(torch.float32, None)] * 6
