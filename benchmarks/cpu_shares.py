"""Which kind of process a running job's CPU time goes to."""

import contextlib
from collections import Counter

import psutil

MODEL_WORK = ("vLLM's engine", "Trainer")
OTHER_WORK = ("Episodes", "vLLM's server", "Driver", "Rewards", "Ray and the rest")
# Ray names a process after its actor's class. The reward service's forks keep the name of the worker that made them.
_KIND_BY_NAME = {
    "EngineCore": "vLLM's engine",
    "WorkerDict": "Trainer",
    "EpisodeWorker": "Episodes",
    "InterruptibleServer": "vLLM's server",
    "TaskRunner": "Driver",
    "ScoringWorker": "Rewards",
    "RewardLoopWorker": "Rewards",
}


def cpu_seconds(driver: psutil.Process) -> Counter[str]:
    """So far, of the job's living processes."""
    seconds: Counter[str] = Counter()
    for process in (driver, *driver.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            title = " ".join([process.name(), *process.cmdline()[:1]])
            kind = next((kind for name, kind in _KIND_BY_NAME.items() if name in title), OTHER_WORK[-1])
            seconds[kind] += sum(process.cpu_times()[:2])
    return seconds
