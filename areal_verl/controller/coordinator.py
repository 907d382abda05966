"""The controller, the fleet and the watchdog, wired together. A real run and a simulated one both go through this."""

from areal_verl.controller import messages
from areal_verl.controller.controller import Controller
from areal_verl.controller.watchdog import Watchdog
from areal_verl.fleet import Fleet, Layout, Machinery, Wait


class Coordinator:
    """Joins the controller, the fleet and the watchdog. After any call to it or to one of them, call ``advance``."""

    def __init__(self, controller: Controller, layout: Layout, machinery: Machinery, *, warning_s: float) -> None:
        self.controller = controller
        self.fleet = Fleet(layout, machinery, controller)
        self.watchdog = Watchdog(controller, self.fleet, warning_s=warning_s, timeout_s=layout.timeout_s)

    def on_replica(self, replica: int, message: messages.ReplicaMessage) -> None:
        if isinstance(message, messages.Closed):
            self.fleet.on_closed(replica)
        elif isinstance(message, messages.Serving):
            swap = message.version, message.paused_s, message.drained_s, message.interrupted
            self.fleet.on_serving(replica, *swap, message.kv_cache_tokens)
        else:
            self.controller.on_replica(replica, message)

    def advance(self) -> None:
        self.fleet.advance()  # First, so that a replica on its way to sleep is sent nothing more.
        self.controller.advance()

    def publish(self, version: int) -> None:
        self.controller.publish(version)
        self.fleet.publish(version)
        self.release()

    def release(self) -> None:
        """The trainer has nothing to do until its next batch. If that is ready, no replica wakes for it."""
        schedule = self.controller.schedule
        waits = schedule.step < schedule.limits.total_steps and schedule.next_batch() is None
        self.fleet.release(Wait.BATCH if waits else Wait.NOTHING)
