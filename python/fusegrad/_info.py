"""What was built, and what will run on this machine."""

import platform

import torch

from ._core import native


def describe() -> str:
    build = native.build_info()
    cuda = "none: this is a CPU-only build"
    if build["cuda_version"]:
        targets = (
            f"sm_{name.split('-')[0]}" + ("" if name.endswith("-real") else "+PTX")
            for name in build["cuda_architectures"].split()
        )
        cuda = f"{' '.join(targets)}, built with CUDA {build['cuda_version']}"
    lines = {
        "fusegrad": f"{build['version']}, built with {build['compiler']}",
        "PyTorch": f"{torch.__version__} on Python {platform.python_version()}",
        "CPU kernels": build["cpu_instruction_sets"],
        "CUDA kernels": cuda,
        "cpu": f"runs the {build['cpu_instruction_set']} kernels"
        f" on {torch.get_num_threads()} threads",
    }
    for index in range(torch.cuda.device_count()):
        obstacle = native.cuda_obstacle(index)
        path = f"the portable path: {obstacle}" if obstacle else "the CUDA kernels"
        lines[f"cuda:{index}"] = f"{torch.cuda.get_device_name(index)} runs {path}"
    if torch.cuda.device_count() == 0:
        lines["cuda"] = "PyTorch sees no GPU"
    lines["other devices"] = "run the portable path"
    return "\n".join(f"{name:<15}{value}" for name, value in lines.items())
