"""Takes responses from the agent-loop workers to verl's reward workers, several in one call."""

import asyncio
import itertools
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict
from verl.experimental.reward_loop.reward_loop import RewardLoopWorker
from verl.protocol import DataProto

from areal_verl.rollout.peer import unrecorded

# Episodes that get their last turns together ask for their scores within about this time.
_GATHER_S = 0.005
# A score is held up by the others of its call for this long at most.
_QUICK_S = 0.05

Score = dict[str, Any]


class _ScoreInput(NamedTuple):
    """A ``DataProto`` of a few short rows, for which verl's own way to pickle, ``torch.save``, is slow."""

    arrays: dict[str, np.ndarray]
    fields: dict[str, np.ndarray]
    meta_info: dict[str, Any]

    @classmethod
    def of(cls, data: DataProto) -> "_ScoreInput":
        return cls({name: rows.numpy() for name, rows in data.batch.items()}, data.non_tensor_batch, data.meta_info)

    def data(self) -> DataProto:
        tensors = {name: torch.from_numpy(rows.copy()) for name, rows in self.arrays.items()}
        return DataProto(TensorDict(tensors, len(tensors["responses"])), self.fields, self.meta_info)


class ScoringWorker(RewardLoopWorker):
    """verl's reward worker, which also takes several requests in one call.

    Invariant: a check that is slow or raises touches no other. It gets a number, and its own call fetches its outcome.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._numbers = itertools.count()
        self._unfetched: dict[int, asyncio.Task[Score]] = {}

    @unrecorded
    async def score_all(self, requests: list[_ScoreInput]) -> list[Score | int]:
        checks = [asyncio.create_task(self._check(request)) for request in requests]
        await asyncio.wait(checks, timeout=_QUICK_S if len(checks) > 1 else None)
        return [self._score_or_number(check) for check in checks]

    @unrecorded
    async def fetch(self, number: int) -> Score:
        return await self._unfetched.pop(number)

    async def _check(self, request: _ScoreInput) -> Score:
        # verl's agent loop needs this key, which its own path for a classifying reward model leaves out.
        return {"reward_extra_info": {}} | await self.compute_score(request.data())

    def _score_or_number(self, check: asyncio.Task[Score]) -> Score | int:
        if check.done() and not check.cancelled() and check.exception() is None:
            return check.result()
        self._unfetched[number := next(self._numbers)] = check
        return number


class ScoreClient:
    """One agent-loop worker's connection to one ``ScoringWorker``.

    Invariant: each number that the worker hands out is fetched, also if its episode has been cancelled.
    """

    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self._gathered: list[_ScoreInput] = []
        self._next_call: asyncio.Task[list[Any] | None] | None = None

    async def score(self, data: DataProto) -> Score:
        self._gathered.append(request := _ScoreInput.of(data))
        place = len(self._gathered) - 1
        self._next_call = self._next_call or asyncio.create_task(self._call_when_gathered())
        outcomes = await asyncio.shield(self._next_call)
        if outcomes is None:
            outcomes, place = await asyncio.shield(self._call([request])), 0
        outcome = outcomes[place]
        return outcome if isinstance(outcome, dict) else await outcome

    async def _call_when_gathered(self) -> list[Any] | None:
        """None if the call failed. One request that cannot be pickled does that, so each must then be sent alone."""
        await asyncio.sleep(_GATHER_S)
        requests, self._gathered, self._next_call = self._gathered, [], None
        try:
            return await self._call(requests)
        except Exception:
            return None

    async def _call(self, requests: list[_ScoreInput]) -> list[Any]:
        outcomes = await self._worker.score_all.remote(requests)
        return [self._worker.fetch.remote(one) if isinstance(one, int) else one for one in outcomes]
