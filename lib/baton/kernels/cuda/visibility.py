"""Reports a slow path if this process was given a GPU that torch cannot use, since it then runs on the CPU."""

import os
from collections.abc import Mapping
from pathlib import Path

import torch

from baton.utils.slow_paths import report_slow_path

_DEVICES = Path("/dev")


def report_unusable_gpu() -> None:
    if torch.cuda.is_available():
        return
    has_device = any(_DEVICES.glob("nvidia[0-9]*"))
    if cause := unusable_gpu_cause(os.environ, has_device, torch.version.cuda):
        advice = "To choose the CPU, set kernels to native"
        report_slow_path("kernels", f"The model runs on the CPU, although there is a GPU, since {cause}. {advice}")


def unusable_gpu_cause(variables: Mapping[str, str], has_device: bool, cuda_version: str | None) -> str | None:
    """Why torch finds no GPU, or None if this process was given none."""
    # Kubernetes' device plugin lists the pod's GPUs here. NVIDIA's images say "all" on any machine.
    allocated = variables.get("NVIDIA_VISIBLE_DEVICES", "") not in ("", "all", "none", "void")
    if variables.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not (allocated or has_device):
        return None
    if not cuda_version:
        return "this build of torch has no CUDA. Use the cuda image, or install baton-serving[cuda]"
    if not has_device:
        return "the container has no /dev/nvidia device. Check the pod's runtimeClassName"
    return f"torch cannot open the GPU. Check that the driver supports CUDA {cuda_version}, and CUDA_VISIBLE_DEVICES"
