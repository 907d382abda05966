"""The three ways in which a version reaches the replicas. Each also decides what a replica's death means."""

import asyncio
import sys
import threading
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

import ray
from omegaconf import DictConfig
from verl.checkpoint_engine import CheckpointEngineManager
from verl.single_controller.ray import RayClassWithInitArgs, RayWorkerGroup
from verl.utils.config import omega_conf_to_dataclass

from areal_verl.errors import RunError
from areal_verl.rollout.link import ControllerLink, describe
from areal_verl.settings import Settings
from areal_verl.settings.job import Job
from areal_verl.weights import ray_store
from areal_verl.weights.host_copy import staged_weights
from areal_verl.weights.workers import ReceivingWorker, StoredWeights

if TYPE_CHECKING:
    from areal_verl.rollout.replicas import Replica, ReplicaManager

# Time for Ray to count a dead replica's devices as free again, multiplied by the number of the try.
_RESTART_DELAY_S = 2.0


class DirectPublisher:
    """verl's own update: all replicas and the trainer stand still for the export, the transfer and the load."""

    def __init__(self, config: DictConfig, trainers: Any, replicas: "ReplicaManager", link: ControllerLink) -> None:
        engine = omega_conf_to_dataclass(config.actor_rollout_ref.rollout.checkpoint_engine)
        self._manager = CheckpointEngineManager(engine, trainers, replicas.get_replicas())
        self._link = link
        for number, replica in enumerate(replicas.get_replicas()):
            link.spawn(self._serve(number, replica))

    async def _serve(self, number: int, replica: "Replica") -> None:
        error = await self._link.serve_replica(number, replica.server_handle)
        raise RunError(
            f"Replica {number} died, and this weight update cannot replace a member of its group: {describe(error)}"
        )

    def publish(self, version: int) -> dict[str, Any]:
        """Returns the transport's metrics, as soon as the trainer may change its weights."""
        update = _in_background(self._manager.update_weights, version)
        self._link.wait_for([update], ended_by=RunError)  # A request to stop must let it finish.
        return update.result()


class GroupPublisher(DirectPublisher):
    """A staged copy goes to all replicas' hosts over the job's checkpoint engine, while both sides work."""

    def __init__(self, config: DictConfig, trainers: Any, replicas: "ReplicaManager", link: ControllerLink) -> None:
        super().__init__(config, trainers, replicas, link)
        workers = [worker for replica in self._manager.replicas for worker in replica.workers]
        worker_class = RayClassWithInitArgs(ray.remote(ReceivingWorker))
        self._receivers = RayWorkerGroup(worker_handles=workers, ray_cls_with_init=worker_class)
        self._transfer: Future[None] | None = None

    def publish(self, version: int) -> dict[str, Any]:
        trainers = self._manager.actor_wg
        if self._transfer is not None:
            self._link.wait_for([self._transfer], ended_by=RunError)
        self._manager.build_process_group(self._receivers)
        trainers.start_sending(version)
        self._transfer = self._link.submit(self._deliver(version, trainers.finish_sending()))
        return {}

    async def _deliver(self, version: int, sending: list[ray.ObjectRef]) -> None:
        try:
            await asyncio.gather(*sending, *(self._deliver_to(replica, version) for replica in self._manager.replicas))
            for side in (self._manager.actor_wg, self._receivers):  # This frees the buckets on their devices.
                await asyncio.gather(*side.execute_checkpoint_engine(["finalize"] * side.world_size))
        except Exception as error:
            self._link.halt(RunError(f"Version {version} did not reach the replicas: {describe(error)}"))

    async def _deliver_to(self, replica: "Replica", version: int) -> None:
        receipts = (worker.copy_received.remote(version, worker in replica.first_workers) for worker in replica.workers)
        copies = [copy for copy in await asyncio.gather(*receipts) if copy]
        await replica.server_handle.swap.remote(version, staged_weights(copies, None))


class StorePublisher:
    """Each replica fetches the latest version from Ray's object store at its own pace, so it can be replaced."""

    def __init__(self, config: DictConfig, trainers: Any, replicas: "ReplicaManager", link: ControllerLink) -> None:
        self._settings, self._trainers, self._replicas, self._link = Settings.of(config), trainers, replicas, link
        self._latest: StoredWeights | None = None
        self._behind = {number: asyncio.Event() for number in range(len(replicas.get_replicas()))}
        for number in list(self._behind):
            link.spawn(self._supervise(number))

    def publish(self, version: int) -> dict[str, Any]:
        self._latest = None  # The store can then reuse its memory, unless a replica is still fetching it.
        weights = self._trainers.store_weights(version)[0]

        async def announce() -> None:
            self._latest = weights
            for behind in self._behind.values():
                behind.set()

        self._link.submit(announce())
        return {}

    async def _follow(self, replica: "Replica", behind: asyncio.Event) -> None:
        # Without interruption a swap waits for the longest response, for which there is no limit.
        limit = self._settings.rollout_timeout_s if self._settings.interrupt else None
        behind.set()
        while await behind.wait():
            behind.clear()
            await asyncio.wait_for(self._deliver_latest(replica), limit)

    async def _deliver_latest(self, replica: "Replica") -> None:
        if (weights := self._latest) is None:
            return
        copies = await asyncio.gather(*(worker.copy_stored.remote(weights) for worker in replica.first_workers))
        await replica.server_handle.swap.remote(weights.version, staged_weights(copies, weights.adapter))

    async def _supervise(self, number: int) -> None:
        replicas = self._replicas.get_replicas()
        for attempt in range(self._settings.max_replica_restarts + 1):
            try:
                if attempt:
                    await asyncio.sleep(_RESTART_DELAY_S * attempt)
                    await asyncio.wrap_future(_in_background(self._replicas.restart, number, attempt))
                following = self._follow(replicas[number], self._behind[number])
                error = await self._link.serve_replica(number, replicas[number].server_handle, following)
            except Exception as failure:
                error = failure
                print(f"async_ppo: replica {number} did not start: {describe(error)}", file=sys.stderr, flush=True)
            await asyncio.wrap_future(_in_background(replicas[number].tear_down))
        del self._behind[number]
        reason = f"Replica {number} has used up its {self._settings.max_replica_restarts} restarts: {describe(error)}"
        if not self._behind:
            raise RunError(f"No replica is left. {reason}")
        print(f"async_ppo: the run goes on with {len(self._behind)} replicas. {reason}", file=sys.stderr, flush=True)


def _in_background(function: Any, *arguments: Any) -> Future[Any]:
    """Unlike an executor's thread, this one does not keep a finished run waiting for a stuck replica."""
    outcome: Future[Any] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(function(*arguments))
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome


Publisher = DirectPublisher | StorePublisher


def publisher_class(config: DictConfig) -> type[Publisher]:
    # verl's transports do not carry an adapter's config. An adapter is small enough for the object store.
    if Job(config).has_unmerged_lora:
        return StorePublisher
    if Settings.of(config).weight_update == "direct":
        return DirectPublisher
    through_store = config.actor_rollout_ref.rollout.checkpoint_engine.backend == ray_store.BACKEND
    return StorePublisher if through_store else GroupPublisher
