"""Loaded into verl's trainers, it cuts their 2 s polls and 1 s sleeps to 0.1 s, to show what those cost."""

import asyncio
from types import ModuleType, SimpleNamespace
from typing import Any

from areal_verl.compat.imports import after_import

_WAIT_S = 0.1  # Each poll lists all of TransferQueue, so much shorter ones would cost more than they save.


def _shorten_polls(module: ModuleType) -> None:
    build = module.ReplayBuffer.__init__

    def build_eager(buffer: Any, *args: Any, **kwargs: Any) -> None:
        build(buffer, *args, **kwargs)
        buffer.poll_interval = _WAIT_S

    module.ReplayBuffer.__init__ = build_eager


def _shorten_sleeps(module: ModuleType) -> None:
    vars(module)["asyncio"] = SimpleNamespace(**vars(asyncio) | {"sleep": lambda _: asyncio.sleep(_WAIT_S)})


after_import("verl.trainer.ppo.v1.replay_buffer", _shorten_polls)
after_import("verl.workers.rollout.llm_server", _shorten_sleeps)
