"""Requests for scores share a call, and still do not depend on each other."""

import asyncio
import pickle
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from verl.experimental.reward_loop.reward_loop import RewardLoopWorker
from verl.protocol import DataProto

from areal_verl.rollout.scoring import ScoreClient, ScoringWorker


def request(number, kind="quick"):
    tensors = {"prompts": torch.tensor([[1, 2]]), "responses": torch.tensor([[number, 0, 0]])}
    return DataProto.from_dict(tensors, {"kind": np.array([kind])}, {"number": number})


@pytest.fixture
def service(monkeypatch):
    """A client and its worker, whose slow checks wait for ``release``. ``calls`` names each call between the two."""
    release, calls = asyncio.Event(), []

    async def compute_score(worker, data):
        assert data.batch["prompts"].tolist() == [[1, 2]] and len(data) == 1
        data.batch["responses"][0, 1:] = 1  # A reward manager may write to its request.
        if (kind := data.non_tensor_batch["kind"][0]) == "slow":
            await release.wait()
        elif kind == "raises":
            raise ValueError(f"request {data.meta_info['number']}")
        return {"reward_score": data.batch["responses"][0, 0].item()}

    monkeypatch.setattr(RewardLoopWorker, "__init__", lambda worker: None)
    monkeypatch.setattr(RewardLoopWorker, "compute_score", compute_score)
    worker = ScoringWorker()

    def method(name):
        def remote(argument):
            calls.append(name)
            return asyncio.ensure_future(getattr(worker, name)(pickle.loads(pickle.dumps(argument))))

        return SimpleNamespace(remote=remote)

    client = ScoreClient(SimpleNamespace(score_all=method("score_all"), fetch=method("fetch")))
    return SimpleNamespace(score=client.score, worker=worker, release=release, calls=calls)


def test_requests_that_come_together_share_a_call_and_each_gets_its_own_score(service):
    async def run():
        together = await asyncio.gather(*(service.score(request(number)) for number in range(5)))
        return [*together, await service.score(request(5))]

    assert asyncio.run(run()) == [{"reward_score": number, "reward_extra_info": {}} for number in range(6)]
    assert service.calls == ["score_all"] * 2


def test_a_check_that_is_slow_or_raises_touches_no_other(service):
    async def run():
        kinds = ["slow", "raises", "quick"]
        slow, raises, quick = (asyncio.create_task(service.score(request(*one))) for one in enumerate(kinds))
        assert (await asyncio.wait_for(quick, 10))["reward_score"] == 2
        with pytest.raises(ValueError, match="request 1"):
            await raises
        assert not slow.done()
        service.release.set()
        assert (await slow)["reward_score"] == 0

    asyncio.run(run())


def test_a_cancelled_episode_takes_no_other_score_with_it_and_leaves_nothing_in_the_worker(service):
    async def run():
        cancelled, other = (asyncio.create_task(service.score(request(*one))) for one in enumerate(["slow", "quick"]))
        await asyncio.sleep(0)
        cancelled.cancel()
        assert (await other)["reward_score"] == 1
        await asyncio.sleep(0)

    asyncio.run(run())
    assert service.calls == ["score_all", "fetch"] and not service.worker._unfetched


def test_a_request_that_cannot_be_pickled_fails_alone(service):
    requests = [request(number) for number in range(3)]
    requests[1].meta_info["lock"] = threading.Lock()

    async def run():
        return await asyncio.gather(*map(service.score, requests), return_exceptions=True)

    first, error, last = asyncio.run(run())
    assert (first["reward_score"], last["reward_score"]) == (0, 2)
    assert isinstance(error, TypeError) and "cannot pickle '_thread.lock'" in str(error)
