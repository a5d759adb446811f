"""Which figures the docs show, by the name of the region that holds them."""

from figure_markdown import Row, Table, spelled

_STEP = ("{ms:.1f} ({gb:.1f})", "{ms:.1f}")
_SMALL_STEP = ("{ms:.1f} ({gb:.3g})",)
_TIMES = ("{forward_us:,.0f} / {backward_us:,.0f}",)
_PERCENTS = (
    "{forward_percent:.0f} / {backward_percent:.0f}",
    "{forward_percent:.0f}",
    "{backward_percent:.0f}",
)
_PEERS = {"fusegrad": "fusegrad", "eager": "eager", "compile": "compiled", "liger": "Liger"}
_WAYS = {
    "eager": "eager",
    "inductor": "compiled",
    "liger": "Liger",
    "patched": "`patch`",
    "fusegrad": "backend",
}
_OPTIMISERS = {name: f"`{name}`" for name in ("LazyAdamW", "RowwiseAdagrad")}

META_HSTU = Row("cuda/meta_step", "hstu", "Meta's HSTU", ("", "+sizes"))
PADDED_HSTU = Row("cuda/models", "hstu", "padded HSTU")
DLRM = Row("cuda/models", "dlrm", "DLRM", ("", " sparse"))
SMALL_LLAMA = Row("cuda/models", "llama", "small Llama")
LLAMA = Row("cuda/models", "llama-large", "Llama")


def _rows(operator: str, *keys: str) -> list[Row]:
    return [Row(f"cuda/{operator}", key) for key in keys]


def _named(group: str, *keys: str) -> list[Row]:
    return [Row(group, key, f"`{group.partition('/')[2]}` {spelled(key)}") for key in keys]


def _on_slower_cpu(row: Row, label: str = "") -> Row:
    """For a step that waits for the host, and so has figures from two kinds of CPU."""
    return row._replace(group=row.group.replace("cuda", "slower-cpu"), label=label or row.label)


def _quality(group: str, key: str, label: str, metric: str) -> Row:
    formats = f"{{{metric}:.3f}} ± {{{metric}_sd:.3f}}", f"{{{metric}:.3f}}"
    return Row(group, key, label, formats=formats)


def _fact(group: str, key: str, label: str, form: str) -> Row:
    return Row(group, key, label, formats=[form])


_SHORT, _LOSS = "128x200x4x64", "131263x256x25600"
_SHORT_LAYERS = Row("cuda/layers", "200", spelled(_SHORT))
_SWEEP = "{forward:.1f} / {backward:.1f}; {behind:.0f} of {times:.0f} lose over 5%"
_FACTS = [
    ("cuda/product_sweep", "all", "random products' mean speed-up", _SWEEP),
    ("cpu/product_sweep", "all", "on a CPU, in float32", "{float32:.1f}"),
    (
        "cuda/checks",
        "sm_90 attention",
        "sm_90 attention over the general kernel",
        "{least}–{most}×",
    ),
    ("h200/widths", "4096", "`layer_norm` of 4,096, percent of an H200's copy rate", _PERCENTS[0]),
    ("cuda/checks", "Meta's HSTU", "patched HSTU's relative gradient error", "{gradients:.0e}"),
    ("cpu/checks", "example", "the example's, against Meta's model", "{float32:.0e}"),
    ("cpu/checks", "SmolLM2", "patched SmolLM2-135M's losses differ by", "{difference:.0e}"),
    ("cpu/checks", "distilgpt2", "patched distilgpt2's", "{difference:.0e}"),
    ("cpu/checks", "reading", "reading 20 million ratings", "{seconds} s, {gb} GB"),
]

TABLES = {
    "headline": Table(
        "training step",
        {"eager": "eager", "inductor": "`torch.compile`", "liger": "Liger", "patched": "`patch`"},
        [META_HSTU, LLAMA, SMALL_LLAMA, DLRM],
        _STEP,
        "Milliseconds a step on an H100, and in brackets peak gigabytes. Each column is at its "
        "best setting, and Liger has only language models.",
    ),
    "steps": Table(
        "model",
        _WAYS,
        [
            META_HSTU._replace(variants=[""]),
            META_HSTU._replace(label="without graph breaks", variants=["+sizes"]),
            Row("cuda/meta_step", "sasrec", "Meta's SASRec"),
            PADDED_HSTU,
            PADDED_HSTU._replace(label="with CUDA graphs", variants=["+graphs"]),
            DLRM._replace(variants=[""]),
            DLRM._replace(label="with sparse gradients", variants=[" sparse"]),
            SMALL_LLAMA,
            Row("cuda/models", "gpt2", "GPT-2"),
            Row("cuda/models", "gpt2 --batch 1", "one sequence"),
            Row("cuda/models", "bert", "BERT"),
        ],
        _STEP,
    ),
    "slower_cpu": Table(
        "model",
        _WAYS,
        [_on_slower_cpu(row) for row in (META_HSTU, PADDED_HSTU, DLRM, SMALL_LLAMA)],
        ["{ms:.1f}"],
        "Short steps wait for the host. Here they are, at their best settings, on a CPU that takes "
        "twice as long for a small call.",
    ),
    "llama": Table(
        "model",
        _WAYS,
        [LLAMA],
        _STEP,
        "The larger Llama has 8 layers of width 2,048, 128,256 words and bfloat16 weights, on "
        "8 × 2,048 tokens.",
    ),
    "layers": Table(
        "batch × length × heads × size",
        {"meta": "Meta", "patched": "`patch`", "module": "`nn.HSTULayer`"},
        [
            _SHORT_LAYERS,
            _on_slower_cpu(_SHORT_LAYERS, "on a slower CPU"),
            Row("cuda/layers", "1024", spelled("512x1024x4x64")),
            Row("cuda/layers", "4096", spelled("64x4096x4x128")),
        ],
        _SMALL_STEP,
    ),
    "example": Table(
        "run",
        {"torch": "PyTorch", "fusegrad": "fusegrad"},
        [
            Row("cuda/example", "defaults"),
            Row("cuda/example", "demo", "`--preset demo`"),
            Row("cpu/example", "defaults", "defaults, CPU"),
        ],
        _SMALL_STEP,
    ),
    "quality": Table(
        "metric",
        {"torch": "PyTorch", "fusegrad": "fusegrad", **_OPTIMISERS, "popular": "popularity"},
        [
            _quality("cpu/quality", "defaults", "HR@10", "hr_at_10"),
            _quality("cpu/quality", "defaults", "NDCG@10", "ndcg_at_10"),
            _quality("cpu/quality", "2 negatives", "HR@10, 2 negatives", "hr_at_10"),
            _quality("cuda/checks", "Meta's HSTU, trained", "HR@10, Meta's HSTU", "hr_at_10"),
        ],
        (),
    ),
    "memory": Table(
        "operator, shape",
        _PEERS,
        [
            *_named("cuda/norm_multiply_dropout", "262144x512 bfloat16", "1048576x50 bfloat16"),
            *_named("cuda/layer_norm", "32768x4096 bfloat16"),
            *_named("cuda/rms_norm", "1048576x128 bfloat16", "1024x131072 bfloat16"),
            *_named("cuda/add_norm", "32768x4096 bfloat16 rms"),
            *_named("cuda/var_mean", "2097152x32 bfloat16"),
            *_named("cuda/gated", "8192x14336 bfloat16 silu"),
            Row("cuda/rope", "8x4096x32x8x128 bfloat16", "`rope`, 32,768 tokens, 40 heads of 128"),
            Row("cuda/slices", "131072x2048 bfloat16", "`slices`, backward"),
        ],
        _PERCENTS,
    ),
    "attention": Table(
        "batch × length × heads × size",
        {"fusegrad": "fusegrad", "meta": "Meta", "compile": "compiled", "cudnn": "cuDNN"},
        _rows(
            "hstu_attention",
            f"{_SHORT} bfloat16 full",
            f"{_SHORT} bfloat16 full, tables",
            f"{_SHORT} bfloat16 uniform",
            "512x1024x4x64 bfloat16 uniform",
            "32x4096x4x128 bfloat16 full",
            "8x8192x4x256 bfloat16 full",
        ),
        _TIMES,
    ),
    "embedding": Table(
        "rows × width × ids",
        _PEERS,
        _rows(
            "embedding",
            "1000000x128x1048576 float32 uniform",
            "1000000x128x1048576 float32 zipf",
            "50257x768x65536 bfloat16 zipf",
        ),
        ["{backward_percent:.0f}"],
    ),
    "bags": Table(
        "ids",
        _PEERS,
        [
            Row("cuda/embedding_bag", f"1000000x128x65536x20 float32 {skew}", skew)
            for skew in ("uniform", "zipf", "max")
        ],
        _TIMES,
    ),
    "table_steps": Table(
        "rows × width × ids",
        {**_OPTIMISERS, "fused AdamW": "fused AdamW", "SparseAdam": "`SparseAdam`"},
        [
            *_rows("table_steps", "10000000x128x1048576", "131263x256x25600"),
            _fact("cuda/table_steps", "131263x256x25600", "its kernels, µs", "{kernels_us:.0f}"),
            Row("cpu/table_steps", key := "1000000x128x104857", f"{spelled(key)}, CPU"),
        ],
        ["{ms:.3f}"],
    ),
    "sampled_softmax": Table(
        "negatives",
        _PEERS,
        [
            Row("cuda/sampled_softmax_loss", f"{_LOSS}x{key}", label)
            for key, label in {
                "128 float32": "128 each",
                "128 float32 table-first": "peers normalising the table first",
                "8192 float32 shared": "8,192 shared",
            }.items()
        ],
        _SMALL_STEP,
    ),
    "cross_entropy": Table(
        "tokens × classes × width",
        {**_PEERS, "cce": "Cut Cross-Entropy"},
        _rows(
            "linear_cross_entropy",
            "25600x26744x64 bfloat16",
            "25600x131072x256 bfloat16",
            "16384x50257x768 bfloat16",
            "8192x128256x2048 bfloat16",
            "8192x128256x2048 bfloat16 ignored",
            "25600x26744x64 float32 TF32",
            "25600x26744x64 float32",
        ),
        _SMALL_STEP,
        "For `linear_cross_entropy`, the memory is what it holds beyond its inputs, gradients "
        "included. Cut Cross-Entropy runs without its filter on gradients. In the row marked "
        "ignored, four targets in five are.",
    ),
    "products": Table(
        "shapes",
        {**_PEERS, "einsum": "`einsum`"},
        [
            Row("cuda/matmul", f"{a} @ {b} bfloat16", f"({a}) @ ({b})".replace("x", ", "))
            for a, b in [
                ("256x256", "512x256x512"),
                ("65536x8x8", "65536x8x8"),
                ("64x1x256x128", "1x32x128x256"),
            ]
        ]
        + [Row("cuda/linear", "1048576x64 linear 256x64 bfloat16 bias", "`linear`, 64 to 256")],
        _TIMES,
    ),
    "small_calls": Table(
        "call",
        {"fusegrad": "fusegrad", "eager": "eager"},
        [
            Row("cuda/small_calls", f"{name} {shape}", f"`{name}` {spelled(shape)}")
            for name, shape in [
                ("layer_norm", "64x1024"),
                ("layer_norm", "32768x1024"),
                ("layer_norm", "65536x1024"),
            ]
        ]
        + [Row("cpu/layer_norm", "2x16 float32 per layer, backward", "one more layer, CPU")],
        ["{ms:.3f}"],
    ),
    "cpu": Table(
        "operator, shape",
        {"fusegrad": "ms, speed-up"},
        [
            *_named("cpu/norm_multiply_dropout", "8192x512 bfloat16"),
            *_named("cpu/layer_norm", "8192x512 float32"),
            *_named("cpu/rms_norm", "8192x512 bfloat16"),
            *_named("cpu/embedding", "131072x256x104857 bfloat16 zipf"),
            Row(
                "cpu/sampled_softmax_loss", "131263x256x2560x128 float32", "the loss, 2,560 queries"
            ),
            Row("cpu/hstu_attention", "16x200x4x64 float32 uniform, tables", "attention, 16 users"),
        ],
        ["{ms:.1f}, {speed_up:.1f}×"],
    ),
    "checks": Table("measurement", {"fusegrad": "result"}, [_fact(*each) for each in _FACTS], ()),
}
