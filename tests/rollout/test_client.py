"""Which sampling parameters an agent loop may send, and for how long it may wait for a tool in validation."""

import asyncio
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from omegaconf import OmegaConf
from vllm.sampling_params import SamplingParams

from areal_verl.compat.agent_loops import AgentLoopRunner
from areal_verl.controller.messages import Answer, Attempt, Request
from areal_verl.errors import RunError
from areal_verl.rollout.client import ControllerClient, Episode, current_episode
from areal_verl.rollout.episodes import EpisodeWorker
from areal_verl.trajectory import Tokens

ROUTES = np.arange(3).reshape(3, 1, 1)


@pytest.fixture
def run_loop(monkeypatch):
    """Runs ``loop(generate)`` as one sample of a real worker, whose requests are answered after ``turn_s``."""

    def without_verl(worker, config):
        worker.config, worker.llm_client = config, ControllerClient(config=config, load_balancer_handle=None)
        worker.scores_samples = False
        worker.tokenizer = SimpleNamespace(encode=lambda text, **options: text.split())

    monkeypatch.setattr(AgentLoopRunner, "__init__", without_verl)
    monkeypatch.setattr("areal_verl.rollout.episodes.cut_episode_overhead", lambda: None)
    monkeypatch.setattr("areal_verl.rollout.episodes.set_prompt_cap", lambda cap: None)

    async def run(loop, validate, turn_s, settings):
        lengths = {"prompt_length": 8, "response_length": 8, "enable_rollout_routing_replay": True}
        config = {"actor_rollout_ref": {"rollout": lengths}, "data": {"truncation": "error"}}
        worker = EpisodeWorker(OmegaConf.create(config | {"trainer": {"v1": {"async_ppo": settings}}}))

        def generate(**sampling):
            return worker.llm_client.generate("id", prompt_ids=[1, 2], sampling_params=sampling)

        async def controller():
            while True:
                for request in await worker.collect():
                    assert isinstance(request, Request)
                    await asyncio.sleep(turn_s)
                    await worker.receive([Answer(request.number, Tokens.of([3, 4], [0, 0], [(0, 2)], ROUTES))])

        monkeypatch.setattr(AgentLoopRunner, "run_agent_loop", lambda *arguments, **fields: loop(generate))
        current_episode.set(None if validate else Episode(Attempt(0, 0, 0)))
        answering = asyncio.create_task(controller())
        sample = asyncio.create_task(worker.run_agent_loop({}, {"validate": validate}, index=7, session_id=0))
        assert (await asyncio.wait([sample], timeout=10))[0], "the sample hangs"
        await asyncio.sleep(0)
        if answering.done():
            sample.exception()
            raise answering.exception()  # This ends the run.
        return sample.result()

    return lambda loop, validate=False, turn_s=0, **settings: asyncio.run(run(loop, validate, turn_s, settings))


STATEFUL = {
    "presence_penalty": 0.5,
    "frequency_penalty": -0.5,
    "structured_outputs": {"regex": "a+b"},
    "thinking_token_budget": 0,
    "bad_words": ["one", "two tokens"],
    "extra_args": {"mine": 1},
    "output_text_buffer_length": 3,  # Stands for a field of a later vLLM.
}


@pytest.mark.parametrize("name", STATEFUL)
def test_what_cannot_be_continued_ends_the_run_unless_nothing_interrupts_it(run_loop, name):
    def loop(generate):
        return generate(**{name: STATEFUL[name]})

    with pytest.raises(RunError, match=f"With {name}=.*Leave out {name}, or set .*interrupt=false"):
        run_loop(loop)
    assert run_loop(loop, interrupt=False).token_ids == run_loop(loop, validate=True).token_ids == [3, 4]


def test_a_loop_cannot_hide_the_refusal_by_catching_it(run_loop):
    async def loop(generate):
        return await asyncio.gather(generate(presence_penalty=1), return_exceptions=True)

    with pytest.raises(RunError, match="presence_penalty"):
        run_loop(loop)


def test_neutral_values_and_bad_words_of_one_token_pass(run_loop):
    neutral = {"presence_penalty": 0.0, "structured_outputs": None, "thinking_token_budget": -1, "extra_args": {}}
    assert run_loop(lambda generate: generate(**neutral, bad_words=["one"], max_new_tokens=2)).token_ids == [3, 4]


@pytest.mark.parametrize("options", [{}, {"interrupt": False}, {"validate": True}], ids=str)
def test_a_field_that_vllm_lacks_ends_the_run(run_loop, options):
    with pytest.raises(RunError, match="vLLM does not have: temprature"):
        run_loop(lambda generate: generate(temprature=1), **options)


def test_routes_begin_where_the_loop_asks(run_loop):
    assert run_loop(lambda generate: generate()).routed_experts.ravel().tolist() == [0, 1, 2]
    assert run_loop(lambda generate: generate(routed_experts_prompt_start=1)).routed_experts.ravel().tolist() == [1, 2]


def test_every_field_of_vllm_has_a_rule_and_a_place_in_the_manual():
    from areal_verl.rollout.sampling import KNOWN_FIELDS

    inputs = {name for name in SamplingParams.__struct_fields__ if not name.startswith("_")}
    assert inputs - {"output_text_buffer_length"} == KNOWN_FIELDS
    manual = (Path(__file__).parents[2] / "docs/sampling.md").read_text()
    assert [name for name in KNOWN_FIELDS if f"`{name}`" not in manual] == []


def test_a_validation_sample_whose_tool_hangs_starts_again_and_is_then_given_up(run_loop, capsys):
    def hangs(times):
        runs = []

        async def loop(generate):
            runs.append(await generate())
            if len(runs) <= times:
                await asyncio.Event().wait()
            return len(runs)

        return loop

    assert run_loop(hangs(2), validate=True, rollout_timeout_s=0.05) == 3
    assert capsys.readouterr().err.count("prompt 7, sample 0 starts again") == 2
    with pytest.raises(TimeoutError, match="prompt 7, sample 0 failed 3 times"):
        run_loop(hangs(3), validate=True, rollout_timeout_s=0.05)


def test_time_on_a_replica_does_not_count_against_a_validation_sample(run_loop):
    async def loop(generate):
        return [await generate(), await generate()]

    assert len(run_loop(loop, validate=True, turn_s=0.3, rollout_timeout_s=0.2, max_tries=1)) == 2
