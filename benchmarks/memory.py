"""The memory estimate against the peak of verl's own training engines, as torch's allocator counts it.

Run it from the checkout's root: ``python -m benchmarks.memory [GROUP ...]``. It uses GPUs if there are any.

Each cell builds verl's ``TrainingWorker`` from a job, in bfloat16 and with packed samples, as on a GPU. A short update
makes the optimizer's state. The peak is then taken over a forward pass with the entropy and an update, each of two
full micro-batches per device, and is the highest of all ranks. The estimate is that of the same job, without its
allowance for CUDA and NCCL, which torch does not count.

On CPUs flash-attn's kernels and the compiled entropy have the doubles of ``tests/gpu/kernels.py``, and Transformer
Engine's layers those of ``areal_verl.cpu``.
"""

import argparse
import os
import socket
import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from areal_verl.compat.hydra_overlay import compose_job
from areal_verl.cpu.job import ACTOR, MODEL, ROLLOUT, cpu_environment
from areal_verl.cpu.workload import write_model
from areal_verl.memory.job_memory import read_model
from areal_verl.settings.job import Job
from tests.gpu import kernels
from tests.gpu.peak import peak_bytes

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TARGET = 0.25
MICRO_BATCHES = 2
PROMPT_TOKENS = 64


def _shape(hidden: int, layers: int, vocabulary: int, **more: Any) -> dict[str, Any]:
    heads = {"num_attention_heads": hidden // 64, "num_key_value_heads": 2, "head_dim": 64}
    sizes = {"hidden_size": hidden, "intermediate_size": 4 * hidden, "num_hidden_layers": layers}
    return sizes | heads | {"vocab_size": vocabulary} | more


MODELS = {
    "small": _shape(256, 4, 8192, tie_word_embeddings=True),
    "medium": _shape(384, 8, 16384, architecture="qwen3"),
    "large": _shape(512, 12, 32768),
    "llama": _shape(320, 6, 12000, architecture="llama", num_key_value_heads=1, intermediate_size=864),
    "wide": _shape(256, 6, 24000, intermediate_size=1536, tie_word_embeddings=True),
    "experts": _shape(
        256, 4, 8192, architecture="qwen3_moe", num_experts=16, num_experts_per_tok=4, moe_intermediate_size=256
    ),
}


@dataclass(frozen=True)
class Cell:
    model: str
    budget: int
    name: str = ""
    overrides: tuple[str, ...] = ()


@dataclass(frozen=True)
class Group:
    """Cells that can share their processes."""

    engine: str
    devices: int
    cells: list[Cell]


def _megatron(**values: Any) -> tuple[str, ...]:
    return tuple(f"++{ACTOR}.megatron.{key}={value}" for key, value in values.items())


GRID = [Cell(model, budget) for model in ("small", "medium", "large") for budget in (1024, 4096)]
EITHER_ENGINE = [Cell("small", 2048, "entropy bonus", (f"{ACTOR}.entropy_coeff=0.01",)), Cell("experts", 2048)]
RECOMPUTE = {"granularity": "full", "method": "uniform", "num_layers": 1}
RECOMPUTED = _megatron(**{f"override_transformer_config.recompute_{key}": value for key, value in RECOMPUTE.items()})
FSDP_ONLY = [
    Cell("medium", 2048, "no checkpointing", (f"{MODEL}.enable_gradient_checkpointing=false",)),
    Cell("medium", 2048, "LoRA", (f"{MODEL}.lora_rank=16",)),
    Cell("small", 2048, "fused kernels", (f"{MODEL}.use_fused_kernels=true",)),
]
GROUPS = {
    "fsdp": Group("dp", 1, GRID + EITHER_ENGINE + FSDP_ONLY),
    "megatron": Group("megatron", 1, [*GRID, *EITHER_ENGINE, Cell("medium", 2048, "recomputation", RECOMPUTED)]),
    "fsdp-2": Group("dp", 2, [Cell("medium", 1024, "2 shards")]),
    "megatron-2": Group(
        "megatron",
        2,
        [
            Cell("medium", 1024, "DP 2"),
            Cell("llama", 2048, "DP 2"),
            Cell("wide", 2048, "DP 2"),
            Cell("medium", 2048, "TP 2", _megatron(tensor_model_parallel_size=2)),
            Cell("medium", 2048, "PP 2", _megatron(pipeline_model_parallel_size=2)),
            Cell("experts", 2048, "EP 2", _megatron(expert_model_parallel_size=2)),
        ],
    ),
}


def _job(group: Group, cell: Cell, folder: Path) -> Any:
    samples = MICRO_BATCHES * group.devices * cell.budget // kernels.SAMPLE_TOKENS
    values: dict[str, Any] = {
        "data.train_batch_size": samples,
        "data.max_prompt_length": PROMPT_TOKENS,
        "data.max_response_length": kernels.SAMPLE_TOKENS - PROMPT_TOKENS,
        f"{MODEL}.path": folder / cell.model,
        f"{ROLLOUT}.name": "vllm",
        f"{ACTOR}.ppo_mini_batch_size": samples,
        f"{ACTOR}.use_dynamic_bsz": True,
        f"{ACTOR}.ppo_max_token_len_per_gpu": cell.budget,
        f"{ACTOR}.optim.total_training_steps": 10,
    }
    if group.engine == "dp":
        values[f"{ACTOR}.strategy"] = "fsdp2"
    if DEVICE == "cpu" and group.engine == "dp":
        values[f"{MODEL}.override_config.attn_implementation"] = kernels.ATTENTION
        values[f"{ACTOR}.optim.override_optimizer_config"] = "{foreach:true}"  # torch's default on a GPU.
    elif DEVICE == "cpu":
        for fusion in ("apply_rope_fusion", "moe_permute_fusion"):
            values[f"{ACTOR}.megatron.override_transformer_config.{fusion}"] = False
    overrides = (f"++{key}={value}" for key, value in values.items())
    return compose_job([f"model_engine={group.engine}", *overrides, *cell.overrides])


def _worker(config: Any) -> Any:
    """The actor's, with the settings that verl's ``ActorRolloutRefWorker`` gives it."""
    from verl.utils.config import omega_conf_to_dataclass
    from verl.workers.engine_workers import TrainingWorker, TrainingWorkerConfig
    from verl.workers.utils.losses import ppo_loss

    model, actor = (omega_conf_to_dataclass(config.actor_rollout_ref[name]) for name in ("model", "actor"))
    engine = actor.engine
    engine.max_token_len_per_gpu = engine.infer_max_token_len_per_gpu = actor.ppo_max_token_len_per_gpu
    worker = TrainingWorker(
        TrainingWorkerConfig(
            model_type="language_model",
            model_config=model,
            engine_config=engine,
            optimizer_config=actor.optim,
            checkpoint_config=actor.checkpoint,
        )
    )
    object.__setattr__(engine, "dtype", "bfloat16")  # The CPU platform has made it float32.
    worker.reset()
    worker.set_loss_fn(partial(ppo_loss, config=actor))
    return worker


def _samples(count: int, **options: Any) -> Any:
    from areal_verl.trainer.step.shards import Shard, engine_input

    response = kernels.SAMPLE_TOKENS - PROMPT_TOKENS
    ones = np.ones(count * response, np.float32)
    shard = Shard(
        input_ids=np.random.default_rng(0).integers(100, size=count * kernels.SAMPLE_TOKENS),
        set_sizes=None,
        borrowed=np.zeros(count, np.int64),
        prompt_lengths=np.full(count, PROMPT_TOKENS),
        response_lengths=np.full(count, response),
        per_token={"response_mask": ones.astype(np.int64), "advantages": ones, "old_log_probs": -9 * ones},
        per_row={},
        attachments=[],
        options={"temperature": 1.0, "padding_rows": [], **options},
    )
    return engine_input(shard)


def _measure(config: Any) -> int:
    with_entropy = bool(config.actor_rollout_ref.actor.entropy_coeff)

    def update(worker: Any, count: int) -> None:
        whole = count * worker.engine.get_data_parallel_size()
        options = {"global_batch_size": whole, "mini_batch_size": whole, "calculate_entropy": with_entropy}
        worker.train_mini_batch(_samples(count, **options))

    def prepare() -> Any:
        update(worker := _worker(config), 1)
        return worker

    def step(worker: Any) -> None:
        count = config.data.train_batch_size // worker.engine.get_data_parallel_size()
        worker.infer_batch(_samples(count, calculate_entropy=True, compute_loss=False))
        update(worker, count)

    peaks = [0] * int(os.environ["WORLD_SIZE"])
    peak = peak_bytes(DEVICE, prepare, step)
    dist.all_gather_object(peaks, peak)
    return max(peaks)


def _install_doubles() -> None:
    from verl.utils import torch_functional

    torch_functional.cross_entropy_loss = kernels.cross_entropy_loss
    torch_functional.FLAH_ATTN_CROSS_ENTROPY_LOSS_AVAILABLE = True
    real_compile = torch.compile

    def compile_entropy(function: Any = None, **options: Any) -> Any:
        if function is None:
            return partial(compile_entropy, **options)
        is_entropy = getattr(function, "__name__", "") in ("entropy_from_logits", "mul_reduce")
        return kernels.fused(function) if is_entropy else real_compile(function, **options)

    torch.compile = compile_entropy


def _run_rank(rank: int, name: str, folder: Path, errors: Any) -> None:
    group, table = GROUPS[name], os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # verl and Megatron print much.
    os.environ["RANK"] = str(rank)
    if DEVICE == "cpu":
        _install_doubles()
    else:
        torch.cuda.set_device(rank)
    for cell in group.cells:
        config = _job(group, cell, folder)
        model = read_model(Job(config), ACTOR)
        estimated, measured = model.peak(group.devices).total, _measure(config)
        if group.engine == "megatron":  # The next cell may have other parallel sizes.
            sys.modules["megatron.core.parallel_state"].destroy_model_parallel()
        if rank == 0:
            errors.put(error := estimated / measured - 1)
            sizes = f"{model.architecture.parameters / 1e6:.0f}M | {cell.budget} | {measured / 2**20:.0f}"
            row = f"| {name} | {cell.model} | {cell.name} | {sizes} | {estimated / 2**20:.0f} | {error:+.0%} |"
            print(row, file=table, flush=True)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"some of {', '.join(GROUPS)}; all by default")
    names = parser.parse_args().groups or list(GROUPS)
    if unknown := set(names) - set(GROUPS):
        parser.error(f"there is no group {', '.join(sorted(unknown))}")
    errors, worst = torch.multiprocessing.get_context("spawn").SimpleQueue(), 0.0
    print(
        f"On {DEVICE}.\n| Group | Model | With | Parameters | Budget | Measured MB | Estimate MB | Error |", flush=True
    )
    with tempfile.TemporaryDirectory() as path:
        folder = Path(path)
        if DEVICE == "cpu":
            os.environ.update(cpu_environment(folder))
        for model in {cell.model for name in names for cell in GROUPS[name].cells}:
            write_model(folder / model, **MODELS[model])
        for name in names:
            devices = GROUPS[name].devices
            if DEVICE != "cpu" and devices > torch.cuda.device_count():
                print(f"{name} needs {devices} GPUs, and is left out.")
                continue
            os.environ.update(WORLD_SIZE=str(devices), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(_free_port()))
            torch.multiprocessing.spawn(_run_rank, (name, folder, errors), nprocs=devices)
    while not errors.empty():
        worst = max(worst, abs(errors.get()))
    print(f"The largest error is {worst:.0%}, and the target {TARGET:.0%}.")
    return int(worst > TARGET)


if __name__ == "__main__":
    sys.exit(main())
