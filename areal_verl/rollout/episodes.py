"""The Ray actor that runs verl's agent loops for the controller."""

import asyncio
import functools
import math
import traceback
from typing import Any

import numpy as np
import ray
from verl.trainer.ppo.v1.agent_loop_tq import apply_greedy_sampling_params

from areal_verl.compat.agent_loops import AgentLoopRunner, cut_episode_overhead, set_prompt_cap
from areal_verl.compat.columns import DO_SAMPLE, SAMPLE_COUNT
from areal_verl.controller import messages
from areal_verl.errors import RunError
from areal_verl.rollout.client import Episode, current_conversation, current_episode
from areal_verl.rollout.conversation import Conversation
from areal_verl.rollout.outbox import Outbox
from areal_verl.rollout.peer import unrecorded
from areal_verl.rollout.scoring import ScoreClient
from areal_verl.rollout.stamps import Stamper
from areal_verl.rollout.validation import run_with_time_limit
from areal_verl.settings import Settings
from areal_verl.trajectory import GREEDY_SCORE, NO_SCORE, Row, storable

_PER_TOKEN_ATTACHMENTS = ("routed_experts", "teacher_ids", "teacher_logprobs")


def truncate_prompt(truncation: str, ids: list[int], limit: int) -> list[int]:
    if len(ids) <= limit:
        return ids
    kept_start = {"left": 0, "middle": limit // 2, "right": limit}.get(truncation)
    if kept_start is None:
        raise RunError(
            f"It has {len(ids)} tokens, but data.max_prompt_length is {limit} and data.truncation is {truncation}. "
            "Raise the limit, set data.filter_overlong_prompts=True, or set data.truncation to left, middle or right."
        )
    return ids[:kept_start] + ids[len(ids) - (limit - kept_start) :]


class EpisodeWorker(AgentLoopRunner):
    """An agent-loop worker. It lives for the whole run, and has one task for each episode in flight.

    Invariant: an episode that is not cancelled ends with ``Done`` or ``Crashed``, or with an error that ends the run.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._outbox = Outbox()
        self._episodes: dict[messages.Attempt, asyncio.Task[None]] = {}
        self._settings = Settings.of(self.config)
        self.llm_client.connect(self._outbox.post, self._outbox.fail, self.tokenizer)
        self.score_through(lambda worker: ScoreClient(worker).score)
        cut_episode_overhead()
        set_prompt_cap(functools.partial(truncate_prompt, self.config.data.truncation))

    @unrecorded
    async def collect(self) -> list[messages.WorkerMessage]:
        return await self._outbox.collect()

    @unrecorded
    async def receive(self, commands: list[messages.WorkerCommand]) -> None:
        for command in commands:
            if isinstance(command, messages.Answer):
                self.llm_client.deliver(command)
            elif isinstance(command, messages.Start):
                for attempt in command.attempts:
                    self._episodes[attempt] = asyncio.create_task(self._run_episode(command, attempt))
            elif task := self._episodes.pop(command.attempt, None):
                task.cancel()

    async def validate(self, batch: Any) -> None:
        """Returns when the whole batch is in TransferQueue, so that verl need not poll for it."""
        await self.generate_sequences(batch)
        await asyncio.gather(*self.background_tasks)

    async def run_agent_loop(self, sampling_params: dict[str, Any], trajectory: dict[str, Any], **fields: Any) -> Any:
        current_conversation.set(Conversation())
        run = functools.partial(super().run_agent_loop, sampling_params, trajectory, **fields)
        try:
            if not trajectory["validate"]:
                return await run()
            name, settings = f"prompt {fields.get('index')}, sample {fields['session_id']}", self._settings
            return await run_with_time_limit(
                run, name, timeout_s=settings.rollout_timeout_s, max_tries=settings.max_tries
            )
        except (RunError, ray.exceptions.RayActorError) as error:  # A dead reward worker does not come back.
            self._end_run(fields.get("index"), error)
            raise

    def _end_run(self, prompt_index: Any, error: BaseException) -> None:
        self._outbox.fail(RunError(f"Prompt {prompt_index}: {getattr(error, 'cause', None) or error}"))

    async def _run_episode(self, start: messages.Start, attempt: messages.Attempt) -> None:
        episode = Episode(attempt)
        current_episode.set(episode)
        rollout = self.rollout_config
        sampling = {"temperature": rollout.temperature, "top_p": rollout.top_p, "top_k": rollout.top_k}
        sampling |= {"repetition_penalty": 1.0, "logprobs": True}
        fields = {"agent_name": rollout.agent.default_agent_loop, **start.fields}
        fields |= {"uid": f"group{attempt.group}", "session_id": attempt.sample, "global_steps": start.step}
        fields.pop(SAMPLE_COUNT, None)
        if not fields.pop(DO_SAMPLE, True):
            apply_greedy_sampling_params(sampling)
        trajectory = {"step": start.step, "sample_index": start.prompt.index, "rollout_n": attempt.sample}
        trajectory["validate"] = False
        try:
            outputs = await self.run_agent_loop(sampling, trajectory, trace=False, **fields)
            stamper = Stamper(episode.turns)
            rows = [self._row(output, outputs[-1], stamper) for output in outputs]
            if self.config.algorithm.adv_estimator == "remax" and attempt.sample == 0:
                apply_greedy_sampling_params(sampling)
                greedy = await self.run_agent_loop(sampling, trajectory, trace=False, **fields)
                rows[-1].reward_info[GREEDY_SCORE] = _finite_score(greedy[-1])
            self._outbox.post(messages.Done(attempt, rows))
        except RunError as error:
            self._end_run(start.prompt.index, error)
        except Exception:
            self._outbox.post(messages.Crashed(attempt, traceback.format_exc(limit=-4)))
        finally:
            self._episodes.pop(attempt, None)

    def _row(self, output: Any, scored: Any, stamper: Stamper) -> Row:
        response = stamper.stamp(
            len(output.prompt_ids), output.response_ids, output.response_mask, output.response_logprobs
        )
        if not np.isfinite(response.log_probs).all():
            raise ValueError("the engine gave it a log-prob that is not finite")
        attachments = self.media_inputs(output)
        if output.routed_experts is not None or "teacher_ids" in output.extra_fields:
            attachments |= {name: value for name, value in output.as_dict().items() if name in _PER_TOKEN_ATTACHMENTS}
        return Row(
            prompt_ids=np.array(output.prompt_ids, np.int32),
            response=response,
            score=_finite_score(scored) if self.scores_samples else NO_SCORE,
            turns=output.num_turns,
            reward_info={
                name: storable(value) for name, value in scored.extra_fields.get("reward_extra_info", {}).items()
            },
            attachments=ray.put(attachments) if attachments else None,
        )


def _finite_score(output: Any) -> float:
    if not math.isfinite(score := float(output.reward_score)):
        raise ValueError(f"its reward is {score}")
    return score
