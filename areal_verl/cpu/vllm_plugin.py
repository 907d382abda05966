"""What vLLM's CPU build needs for RL. vLLM runs it in each of its processes."""

import multiprocessing
import os
from pathlib import Path
from typing import Any

# On a cluster the engine cannot take the trainer's device. Here it could, with ever smaller batches, so it yields.
_ENGINE_NICENESS = 10


def install() -> None:
    import torch
    from vllm.model_executor.layers import utils
    from vllm.v1.worker.cpu_model_runner import CPUModelRunner

    if multiprocessing.current_process().name.startswith("EngineCore"):
        os.nice(_ENGINE_NICENESS)
        Path("/proc/self/comm").write_text("EngineCore")  # As a fork, it would have the driver's name.

    # The CPU path prepacks each linear weight and drops the original, so no update could load.
    def keep_plain_weight(layer: Any, remove_weight: bool) -> None:
        layer.cpu_linear = torch.nn.functional.linear

    utils.dispatch_cpu_unquantized_gemm = keep_plain_weight
    # The warm-up runs a full batch so that it gets compiled. Nothing is compiled here, and it can take half a minute.
    CPUModelRunner.warming_up_model = lambda runner: None
    _adapt_experts()


def _adapt_experts() -> None:
    """Keep experts' weights plain too, and record their routes, which the CPU path does not."""
    from vllm.model_executor.layers.activation import SiluAndMul
    from vllm.model_executor.layers.fused_moe.cpu_fused_moe import _CPU_MOE_ACT_FN, CPUFusedMOE, MoEActivation
    from vllm.model_executor.layers.fused_moe.routed_experts_capturer import RoutedExpertsCapturer
    from vllm.model_executor.models.utils import extract_layer_index

    capturers: list[Any] = []
    build, forward = RoutedExpertsCapturer.__init__, CPUFusedMOE.forward_torch

    def build_and_keep(capturer: Any, *args: Any, **kwargs: Any) -> None:
        build(capturer, *args, **kwargs)
        capturers.append(capturer)

    def record_and_forward(experts: Any, layer: Any, hidden: Any, weights: Any, routes: Any, *rest: Any) -> Any:
        for capturer in capturers:
            capturer.capture(extract_layer_index(layer.layer_name), routes)
        return forward(experts, layer, hidden, weights, routes, *rest)

    RoutedExpertsCapturer.__init__, CPUFusedMOE.forward_torch = build_and_keep, record_and_forward
    CPUFusedMOE.check_grouped_gemm = lambda experts, layer: (False, "none")
    _CPU_MOE_ACT_FN[MoEActivation.SILU] = SiluAndMul.forward_native  # vLLM's entry fails outside its start-up.
