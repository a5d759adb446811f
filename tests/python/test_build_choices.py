"""Which CUDA toolkit the build takes, and what it says when none will do, among mock ones."""

import shutil
import subprocess
from pathlib import Path

import pytest

CMAKE = shutil.which("cmake")
pytestmark = pytest.mark.skipif(CMAKE is None, reason="needs CMake")

SCRIPT = f"""
cmake_minimum_required(VERSION 3.25)
# A mock can be chosen, but builds nothing.
macro(enable_language)
  if(DEFINED ENV{{CUDAARCHS}})
    set(CMAKE_CUDA_ARCHITECTURES $ENV{{CUDAARCHS}})
  endif()
endmacro()
macro(find_package)
endmacro()
include({Path(__file__).parents[2] / "cmake/Cuda.cmake"})
message(NOTICE "host compiler: ${{CMAKE_CUDA_HOST_COMPILER}}; kept: ${{FUSEGRAD_WHY_NO_CUDA}}")
"""


class Machine:
    def __init__(self, root):
        self.root = root

    def program(self, path, script):
        path = self.root / path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)

    def toolkit(self, folder, version, accepts="*"):
        self.program(
            f"{folder}/bin/nvcc",
            f'case "$*" in --version) echo "Cuda compilation tools, release {version}, V1";;'
            f" --list-gpu-arch) echo compute_80; echo compute_90;; {accepts}) ;; *) exit 1;; esac",
        )

    def gpu(self, driver, capability="9.0"):
        self.program(
            "bin/nvidia-smi",
            f'[ $# = 0 ] && echo "| Driver Version: 550.54  CUDA Version: {driver} |" '
            f"|| echo {capability}",
        )

    def configure(self, mode="AUTO", torch="", **variables):
        (self.root / "script.cmake").write_text(SCRIPT)
        settings = {"CUDA": mode, "TORCH_CUDA": torch, "TOOLKIT_FOLDERS": f"{self.root}/cuda-*"}
        flags = [f"-DFUSEGRAD_{name}={value}" for name, value in settings.items()]
        result = subprocess.run(
            [CMAKE, *flags, "-P", "script.cmake"],
            cwd=self.root,
            env={"PATH": str(self.root / "bin"), **variables},
            capture_output=True,
            text=True,
        )
        said = " ".join(result.stderr.replace(f"{self.root}/", "").split())
        return result.returncode, said


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def test_a_toolkit_newer_than_the_driver_is_passed_over(machine):
    machine.gpu("12.4")
    for folder, version in [(".", "13.0"), ("cuda-12.8", "12.8"), ("cuda-12.4", "12.4")]:
        machine.toolkit(folder, version)
    status, said = machine.configure()
    assert (status, "Warning" in said) == (0, False)
    assert "for 90 with cuda-12.4/bin/nvcc" in said


@pytest.mark.parametrize(("mode", "expected"), [("AUTO", 0), ("NATIVE", 0), ("ON", 1)])
def test_without_another_it_gives_the_mend(machine, mode, expected):
    machine.gpu("12.4")
    machine.toolkit(".", "13.0")
    status, said = machine.configure(mode)
    assert status == expected
    assert "is CUDA 13.0, but the driver runs only CUDA 12. Update the driver" in said
    assert ("kept: bin/nvcc is CUDA 13.0" in said) == (mode != "ON")


@pytest.mark.parametrize(
    ("mode", "capability", "variables", "built"),
    [
        ("AUTO", None, {}, "CUDA kernels for 80-real;90 "),
        ("NATIVE", None, {}, "for the CPU only"),
        ("NATIVE", "7.5", {}, "for the CPU only"),
        ("NATIVE", "9.0", {}, "CUDA kernels for 90 "),
        ("NATIVE", "12.0", {}, "CUDA kernels for 80-real;90 "),
        ("NATIVE", None, {"CUDAARCHS": "80"}, "CUDA kernels for 80 "),
    ],
)
def test_a_native_build_needs_a_gpu(machine, mode, capability, variables, built):
    machine.toolkit(".", "13.0")
    if capability:
        machine.gpu("13.0", capability)
    status, said = machine.configure(mode, **variables)
    assert status == 0
    assert f"building {built}" in said


def test_naming_the_chips_builds_for_another_machine(machine):
    machine.gpu("12.4")
    machine.toolkit(".", "13.0")
    status, said = machine.configure("ON", CUDAARCHS="90")
    assert status == 0
    assert "will not run on this machine" in said
    assert "with bin/nvcc" in said


@pytest.mark.parametrize(("torch", "chosen"), [("12.8", "cuda-12.6"), ("13.0", "cuda-13.1")])
def test_without_a_driver_pytorchs_version_decides(machine, torch, chosen):
    for version in ("12.6", "13.1"):
        machine.toolkit(f"cuda-{version}", version)
    status, said = machine.configure(torch=torch)
    assert (status, "Warning" in said) == (0, False)
    assert f"with {chosen}/bin/nvcc" in said


def test_a_toolkit_newer_than_pytorchs_gets_a_warning(machine):
    machine.toolkit(".", "13.0")
    assert "need a driver for CUDA 13" in machine.configure(torch="12.8")[1]


def test_a_host_compiler_that_nvcc_rejects_is_replaced(machine):
    machine.toolkit(".", "12.4", accepts="*g++-12*")
    for name in ("g++-14", "g++-12"):
        machine.program(f"bin/{name}", "")
    assert "host compiler: bin/g++-12;" in machine.configure()[1]


def test_without_any_host_compiler_auto_builds_for_the_cpu(machine):
    machine.toolkit(".", "12.4", accepts="nothing")
    status, said = machine.configure()
    assert status == 0
    assert "for the CPU only" in said
    assert "CUDAHOSTCXX" in said


def test_a_toolkit_that_serialises_wgmma_is_the_last_choice(machine):
    machine.toolkit(".", "12.1")
    assert "Use CUDA 12.4 or later" in machine.configure()[1]
    machine.toolkit("cuda-12.6", "12.6")
    assert "with cuda-12.6/bin/nvcc" in machine.configure()[1]


def test_a_named_nvcc_is_the_only_one_tried(machine):
    machine.toolkit("old", "11.8")
    machine.toolkit(".", "13.0")
    status, said = machine.configure("ON", CUDACXX=str(machine.root / "old/bin/nvcc"))
    assert status == 1
    assert "old/bin/nvcc is not nvcc 12.1 or later" in said


@pytest.mark.parametrize(
    ("capability", "chips", "mend"),
    [("7.5", None, "need sm_80"), ("8.6", "90", "Add 86"), ("9.0", "80-real", "Add 90")],
)
def test_a_gpu_that_the_kernels_do_not_cover_is_named(machine, capability, chips, mend):
    machine.gpu("13.0", capability)
    machine.toolkit(".", "13.0")
    assert mend in machine.configure(**({"CUDAARCHS": chips} if chips else {}))[1]
