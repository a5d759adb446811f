"""The cases of `matmul`, `dot` and `linear`."""

from dataclasses import replace

from ..._core.benchmark import Benchmark
from .cases import ProductCase, build_product, layer, on_a_cpu
from .sweep import CPU_SWEEP, GPU_SWEEP

_MATMUL = Benchmark(
    "matmul",
    build_product,
    gpu_cases=(
        ProductCase((256, 256), other=(512, 256, 512)),
        ProductCase((64, 1, 256, 128), other=(1, 32, 128, 256)),
        ProductCase((32, 16, 1024, 128), other=(32, 1, 128, 1024)),
        ProductCase((262_144, 1, 64), other=(262_144, 64, 32)),
        ProductCase((65_536, 8, 8), other=(65_536, 8, 8)),
        ProductCase((1_048_576, 64), other=(64, 64)),
        ProductCase((262_144, 512), other=(512, 2048)),
        ProductCase((1_048_576, 128), other=(128,)),
        ProductCase((2**26,), other=(2**26,)),
    ),
    cpu_cases=on_a_cpu(
        ProductCase((8, 1, 256, 128), other=(1, 4, 128, 256)),
        ProductCase((256, 256), other=(16, 256, 512)),
        ProductCase((2048, 1, 64), other=(2048, 64, 32)),
        ProductCase((16_384, 8, 8), other=(16_384, 8, 8)),
        ProductCase((32_768, 64), other=(64, 64)),
        ProductCase((32_768, 128), other=(128,)),
        ProductCase((2**22,), other=(2**22,)),
    ),
    sizes=("BATCH", "M", "K", "N"),
    variants=("", "one a", "one b"),
)

BENCHMARKS = [
    _MATMUL,
    Benchmark(
        "linear",
        build_product,
        gpu_cases=(layer(1_048_576, 64, 256), layer(262_144, 512, 2048)),
        cpu_cases=on_a_cpu(
            layer(8192, 64, 256),
            layer(2048, 512, 2048),
            layer(2, 16, 16, per_layer="backward"),
            layer(2, 16, 16, per_layer="autograd.grad"),
        ),
        sizes=("ROWS", "INPUTS", "OUTPUTS"),
        variants=("bias", ""),
    ),
    replace(
        _MATMUL, name="product_sweep", gpu_cases=GPU_SWEEP, cpu_cases=CPU_SWEEP, by_name_only=True
    ),
]
