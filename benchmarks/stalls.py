"""For how long the controller's thread and a server's event loop stand still, with slow rows and in a checkpoint.

Run it from the checkout's root: ``python -m benchmarks.stalls``. docs/performance.md has the method.
"""

import asyncio
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray

from areal_verl.checkpoint.rollout_file import write_rollouts
from areal_verl.controller import messages
from tests.rollout.scripted_server import ScriptedServer
from tests.trainer.rollout_side import Server, Worker, rollout_side

ROW_S, RESPONSES, TOKENS, DECODE_STEP_S = 0.2, 256, 16_000, 0.03
TICK_S = 0.002


class StallMeter:
    """A task that wants to run every ``TICK_S``. How late it wakes is how long its loop stood still."""

    longest_s = 0.0

    async def run(self) -> None:
        while True:
            due = time.perf_counter() + TICK_S
            await asyncio.sleep(TICK_S)
            self.longest_s = max(self.longest_s, time.perf_counter() - due)

    async def take(self) -> float:
        await asyncio.sleep(2 * TICK_S)
        longest_s, self.longest_s = self.longest_s, 0.0
        return longest_s


def compute(seconds: float) -> None:
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        sum(range(100))


class Rows:
    def __init__(self, spend: Callable[[float], None], seconds: float) -> None:
        self._spend, self._seconds = spend, seconds

    def __len__(self) -> int:
        return 100_000

    def __getitem__(self, row: int) -> dict[str, Any]:
        self._spend(self._seconds)
        return {"raw_prompt": [{"content": f"text {row}"}]}


class TimedServer(Server):
    def __init__(self) -> None:
        super().__init__()
        self.requested_at: list[float] = []

    def on_command(self, command: Any) -> None:
        if isinstance(command, messages.Generate):
            self.requested_at.append(time.perf_counter())


def admissions(folder: Path, rows: Rows, batch_groups: int, steps: int, step_s: float) -> str:
    server, meter, first, last = TimedServer(), StallMeter(), [], []
    options = {"batch_groups": batch_groups, "steps": steps + 1, "max_staleness": 0}
    with rollout_side(folder, rows, Worker(), server, **options) as (service, _):
        service._thread.spawn(meter.run())
        for version in range(steps + 1):
            published_at = time.perf_counter()
            service.publish(version) if version else service.open_admission()
            while len(server.requested_at) < (version + 1) * batch_groups:
                time.sleep(0.01)
            if version:
                first.append(server.requested_at[-batch_groups] - published_at)
                last.append(server.requested_at[-1] - published_at)
            time.sleep(step_s)
        stall_s = service._thread.submit(meter.take()).result()
    return (
        f"the controller stood still for {stall_s:.3f} s. From a publication to its first request "
        f"{statistics.median(first):.4f} s, to its last {statistics.median(last):.4f} s"
    )


class DecodingServer(ScriptedServer):
    @property
    def _held(self) -> list[int]:
        return list(self._tickets._tickets)

    async def _give_each(self, tokens: int) -> None:
        while len(self.engine.output_processor.request_states) < RESPONSES:
            await asyncio.sleep(0.01)
        for ticket in self._held:
            self.engine.sample(ticket, range(1000, 1000 + tokens))

    async def decode(self) -> None:
        """Gives each request its tokens, and then one more in every step."""
        await self._give_each(1)
        await self._tickets.hand_back_all()  # So the controller too has a part of each response, and must join them.
        await self._give_each(TOKENS)

        async def go_on() -> None:
            while True:
                await asyncio.sleep(DECODE_STEP_S)
                for ticket in self._held:
                    self.engine.sample(ticket, [7])

        self._meter = StallMeter()
        self._running = [asyncio.create_task(go_on()), asyncio.create_task(self._meter.run())]

    async def stall_s(self) -> float:
        return await self._meter.take()


def checkpoints(folder: Path, repeats: int = 5) -> str:
    server, meter, started_up = ray.remote(DecodingServer).remote(None), StallMeter(), threading.Event()

    async def serve(version: int) -> None:
        await server.start.remote(version)
        started_up.set()

    options = {"batch_groups": RESPONSES // 16, "samples": 16, "max_staleness": 0}
    with rollout_side(folder, Rows(compute, 0), Worker(), server, serve, **options) as (service, _):
        service.open_admission()
        assert started_up.wait(120), service._thread.halts
        ray.get(server.decode.remote())
        service._thread.spawn(meter.run())
        time.sleep(2)
        usual_s, seconds = ray.get(server.stall_s.remote()), []
        service._thread.submit(meter.take()).result()
        for _ in range(repeats):
            started = time.perf_counter()
            groups = service.snapshot(lambda taken: taken.groups)
            seconds.append(time.perf_counter() - started)
            write_rollouts(folder / "rollouts.safetensors", groups)
            assert sum(sample.tokens >= TOKENS for group in groups for sample in group.samples) == RESPONSES
        controller_s, server_s = service._thread.submit(meter.take()).result(), ray.get(server.stall_s.remote())
    return (
        f"the controller stood still for {controller_s:.3f} s, and the server for {server_s:.3f} s "
        f"({usual_s:.3f} s without a checkpoint). A report took {statistics.median(seconds):.2f} s"
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        print(f"Rows that wait {ROW_S} s:", admissions(folder, Rows(time.sleep, ROW_S), 8, 3, 2.0), flush=True)
        print(f"Rows that compute {ROW_S} s:", admissions(folder, Rows(compute, ROW_S), 8, 3, 2.0), flush=True)
        print("Rows of 0.1 ms:", admissions(folder, Rows(compute, 1e-4), 128, 20, 0.1), flush=True)
        ray.init(address="local", num_cpus=1, include_dashboard=False, object_store_memory=1 << 30)
        try:
            print(f"Checkpoints of {RESPONSES} responses of {TOKENS} tokens:", checkpoints(folder), flush=True)
        finally:
            ray.shutdown()


if __name__ == "__main__":
    main()
