"""The parts that run on the six workloads."""

from collections.abc import Sequence

from areal_verl.analysis.compare.comparison import ARMS
from areal_verl.analysis.compare.summary import ArmSummary
from areal_verl.settings import PREFIX
from benchmarks import agent_workload
from benchmarks.runs import OURS, Runs, speed, table
from benchmarks.workloads import WORKLOADS

VERL_MODES = [arm for arm in ARMS if arm != OURS]
BY_HAND = {
    "shared": [f"{PREFIX}.rollout_devices=0"],
    "separate": [f"{PREFIX}.rollout_devices=1"],
    "lending": [f"{PREFIX}.rollout_devices=1", f"{PREFIX}.lend=true"],
}
# In a run of the usual length, no move would pay for its restart. These steps take four to eight minutes. Responses
# change as a run goes on, so short runs only choose the rivals of `adaptive`, which then run for as many steps.
_LONG_STEPS = dict.fromkeys(WORKLOADS, 150) | {"heavy-update": 80, "filtered": 80, "agent": 45}


class OnWorkloads:
    def __init__(self, runs: Runs, workloads: Sequence[str], repeats: int) -> None:
        self._runs, self._workloads, self._repeats = runs, workloads, repeats

    def _job(self, workload: str) -> list[str]:
        return WORKLOADS[workload](self._runs.out / "workload")

    def _verl(self, workload: str) -> dict[str, ArmSummary]:
        return self._runs.compare(workload, ",".join(VERL_MODES), *self._job(workload))

    def _long_job(self, workload: str) -> list[str]:
        return [*self._job(workload), f"trainer.total_training_steps={_LONG_STEPS[workload]}"]

    def _adaptive_and_best_verl(self, workload: str) -> tuple[ArmSummary, ArmSummary]:
        mode = _fastest(self._verl(workload))
        job = [*self._long_job(workload), f"{PREFIX}.rollout_devices=adaptive"]
        repeats = self._repeats if workload == "long-tail" else 1
        arms = self._runs.compare(f"{workload}-adaptive", f"{mode},{OURS}", *job, repeats=repeats)
        return arms[OURS], arms[mode]

    def _adaptive(self, workload: str) -> ArmSummary:
        return self._adaptive_and_best_verl(workload)[0]

    def _by_hand(self, workload: str, placement: str) -> ArmSummary:
        return self._runs.ours(f"{workload}-{placement}", *self._job(workload), *BY_HAND[placement])

    def workloads(self) -> None:
        def row(workload: str) -> list[str]:
            verl = self._verl(workload)
            ours, best = self._adaptive_and_best_verl(workload)
            speeds = [*(verl[mode] for mode in VERL_MODES), best, ours]
            ratio = ours.ratio_to_best_verl
            return [workload, *map(speed, speeds), f"{ratio:.2f}", *_whole_run(ours), f"{best.runs[0].whole_s:.0f}"]

        head = ["Workload", *VERL_MODES, "The best, in a long run", "adaptive", "Ours over it"]
        table([*head, "Our whole time, s", "Of which measured, s", "verl's whole time, s"], map(row, self._workloads))

    def waits(self) -> None:
        """verl's best mode with its polls and sleeps cut short, as if steps were as long as on GPUs."""

        def row(workload: str) -> list[str]:
            mode, job = _fastest(self._verl(workload)), self._long_job(workload)
            eager = self._runs.compare(f"{workload}-waits", mode, *job, loading="short_waits")[mode]
            return [workload, mode, speed(eager), f"{self._adaptive(workload).tokens_per_s / eager.tokens_per_s:.2f}"]

        table(["Workload", "Mode", "Tokens/s", "Ours over it"], map(row, self._workloads))

    def placements(self) -> None:
        def row(workload: str) -> list[str]:
            short = {placement: self._by_hand(workload, placement) for placement in BY_HAND}
            best = self._runs.ours(f"{workload}-by-hand", *self._long_job(workload), *BY_HAND[_fastest(short)])
            return [workload, *map(speed, [*short.values(), best, self._adaptive(workload)])]

        table(["Workload", *BY_HAND, "The best, in a long run", "adaptive"], map(row, self._workloads))

    def shared(self) -> None:
        """Work on which a fixed split leaves devices idle, against verl's mode that shares them."""

        def row(workload: str) -> list[str]:
            ours = [*BY_HAND["shared"], f"{PREFIX}.share_prompts=false"]
            arms = self._runs.compare(f"{workload}-colocated", f"colocate_async,{OURS}", *self._job(workload), *ours)
            return [workload, *map(speed, arms.values()), f"{arms[OURS].ratio_to_best_verl:.2f}"]

        table(["Workload", "colocate_async", OURS, "Ours over it"], map(row, ("heavy-update", "long-prompts")))

    def savings(self) -> None:
        def row(workload: str, key: str) -> list[str]:
            job = [*self._job(workload), *BY_HAND["shared"], f"{PREFIX}.{key}=false"]
            off, on = self._runs.ours(f"{workload}-without-{key}", *job), self._by_hand(workload, "shared")
            return [key, workload, speed(off), speed(on), f"{on.tokens_per_s / off.tokens_per_s:.2f}"]

        rows = [row("long-prompts", "share_prompts"), row("hard-problems", "skip_zero_advantage")]
        table(["Saving", "Workload", "Off", "On", "Gain"], rows)

    def admission(self) -> None:
        def row(workload: str, admission: str) -> list[str]:
            job = [*self._job(workload), f"{PREFIX}.max_staleness=4", f"{PREFIX}.admission={admission}"]
            arm = self._runs.ours(f"{workload}-{admission}", *job)
            return [workload, admission, speed(arm), f"{arm.token_age_high:.2f}", f"{arm.trainer_idle_share:.0%}"]

        rows = [row(load, admission) for load in ("heavy-update", "long-tail") for admission in ("full", "as_needed")]
        table(["Workload", "Admission", "Tokens/s", "Token age", "Trainer idle"], rows)

    def endpoint(self) -> None:
        """The same agent as a loop of verl's, and through the OpenAI endpoint."""
        job = [*self._job("agent"), *agent_workload.overrides(self._runs.out / "workload", endpoint=True)]
        arms = [self._by_hand("agent", "separate"), self._runs.ours("agent-endpoint", *job, *BY_HAND["separate"])]
        cost = 1 - arms[1].tokens_per_s / arms[0].tokens_per_s
        table(["Native", "Endpoint", "Cost"], [[*map(speed, arms), f"{cost:.0%}"]])


def _whole_run(arm: ArmSummary) -> list[str]:
    """The first run's time with its start-up and moves, and the part of it on which the throughput rests."""
    run = arm.runs[0]
    assert run.measurement is not None
    steps = run.measurement.last_step - run.measurement.first_step + 1
    return [f"{run.whole_s:.0f}", f"{steps * run.measurement.step_s:.0f}"]


def _fastest(arms: dict[str, ArmSummary]) -> str:
    return max(arms, key=lambda mode: arms[mode].tokens_per_s)
