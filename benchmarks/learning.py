"""Whether async_ppo learns as well as sync, and how soon, from real runs on two CPU devices.

toy         The built-in task, at windows 1, 4 and 8.
pretrained  SmolLM2-135M-Instruct on learning_task.py's words, with verl's asynchronous modes for one seed.
harder      The same model on its stories, with and without prompts.select=informative.
tuning      sync alone on the --task, scored on the tuning rows. Only this part may guide a task's settings.

Finished runs in --out are reused, and the tables are printed again after each seed.
"""

import argparse
import dataclasses
import math
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import msgspec
import pyarrow.parquet

from areal_verl.analysis.compare.comparison import ARMS
from areal_verl.analysis.compare.quality import BySeed, difference, quality_of, time_to_score
from areal_verl.analysis.compare.summary import SUMMARY_FILE, ArmSummary, Summary, scores_by_seed
from areal_verl.analysis.logs.history import History
from areal_verl.analysis.logs.scores import ScoreCurve
from areal_verl.compat.hydra_overlay import latest_overrides
from areal_verl.cpu import workload
from areal_verl.events import read_metrics
from areal_verl.settings import PREFIX, TRAINER_NAME
from areal_verl.settings.job import ROLLOUT
from benchmarks import learning_task

TOY_STEPS, TOY_VALIDATION_ROWS = 30, 64
VERL_MODES = [arm for arm in ARMS if arm not in ("sync", TRAINER_NAME)]
# A greedy policy repeats the toy's letter from the first steps on, and so hides how far learning has come.
SAMPLED_VALIDATION = [f"{ROLLOUT}.val_kwargs.do_sample=True", f"{ROLLOUT}.val_kwargs.temperature=1.0"]


@dataclasses.dataclass(frozen=True)
class Entry:
    """One row of the tables: an arm with its job, in a comparison's folder of its own."""

    name: str
    arm: str
    folder: Path
    job: list[str]
    steps: int
    seeds: int

    def run(self, seeds: int) -> ArmSummary:
        """Runs those of the first ``seeds`` that are missing."""
        options = ["--out", str(self.folder), "--cpu", "2", "--arms", self.arm, "--allow-short"]
        job = latest_overrides(
            [*self.job, "trainer.val_before_train=True", f"trainer.total_training_steps={self.steps}"]
        )
        command = [sys.executable, "-m", "areal_verl.cli", "ab", *options, "--repeats", str(min(seeds, self.seeds))]
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        with self.folder.with_suffix(".log").open("a") as log:
            if subprocess.run([*command, *job], stdout=log, stderr=log).returncode:
                sys.exit(f"{self.name} failed. {log.name} says why.")
        return msgspec.json.decode((self.folder / SUMMARY_FILE).read_bytes(), type=Summary).arms[self.arm]

    def generated_tokens(self, summary: ArmSummary, until_step: int) -> str:
        """The mean over the seeds."""
        if self.arm != TRAINER_NAME:
            return "-"
        records = (one for run in summary.runs for one in read_metrics(self.folder / self.arm / str(run.repeat)))
        total = sum(one.data.get("async/generated_tokens", 0) for one in records if one.step <= until_step)
        return f"{total / len(summary.runs):,.0f}"

    def warnings(self, summary: ArmSummary) -> str:
        if self.arm != TRAINER_NAME:
            return "-"
        return str(sum(len(History(self.folder / self.arm / str(run.repeat)).drift_warnings) for run in summary.runs))


def longer(steps: int) -> int:
    """The asynchronous arms go on for a sixth more, so that one which trails still has a time to sync's score.

    The learning rate is constant, so the further steps do not change the score at the common step.
    """
    return math.ceil(steps * 7 / 6)


def toy(options: argparse.Namespace) -> Iterator[Entry]:
    out, steps, seeds = options.out / "toy", options.steps or TOY_STEPS, options.seeds or 5
    job = [*workload.write_probe(out / "workload"), *workload.LEARNING, *SAMPLED_VALIDATION, "trainer.test_freq=5"]
    rows = out / "workload" / "validation.parquet"
    workload.write_prompts(rows, workload.PROMPTS + TOY_VALIDATION_ROWS)
    pyarrow.parquet.write_table(pyarrow.parquet.read_table(rows).slice(workload.PROMPTS), rows)
    job += [f"data.val_files='{rows}'", *options.overrides]
    yield _sync(out, job, steps, seeds)
    for window in options.windows:
        ours = [*job, f"{PREFIX}.max_staleness={window}"]
        yield Entry(
            f"{TRAINER_NAME}, window {window}", TRAINER_NAME, out / f"window-{window}", ours, longer(steps), seeds
        )


def pretrained(options: argparse.Namespace) -> Iterator[Entry]:
    out, steps, seeds = options.out / "pretrained", options.steps or learning_task.STEPS, options.seeds or 3
    job = [*learning_task.write_job(options.out / "task", "reported"), *options.overrides]
    yield _sync(out, job, steps, seeds)
    yield Entry(TRAINER_NAME, TRAINER_NAME, out / TRAINER_NAME, job, longer(steps), seeds)
    for mode in options.verl_modes:
        yield Entry(mode, mode, out / mode, job, longer(steps), 1)


def harder(options: argparse.Namespace) -> Iterator[Entry]:
    out, steps, seeds = options.out / "harder", options.steps or learning_task.STORY_STEPS, options.seeds or 3
    job = [*learning_task.write_story_job(options.out / "story", "reported"), *options.overrides]
    yield _sync(out, job, steps, seeds)
    for select in options.select:
        ours = [*job, f"{PREFIX}.prompts.select={select}"]
        yield Entry(f"{TRAINER_NAME}, select={select}", TRAINER_NAME, out / select, ours, longer(steps), seeds)


def tuning(options: argparse.Namespace) -> Iterator[Entry]:
    if options.task == "harder":
        job = learning_task.write_story_job(options.out / "story", "tuning")
    else:
        job = learning_task.write_job(options.out / "task", "tuning")
    out, steps = options.out / f"tuning-{options.task}", options.steps or learning_task.STEPS
    yield _sync(out, [*job, *options.overrides], steps, options.seeds or 1)


def _sync(out: Path, job: list[str], steps: int, seeds: int) -> Entry:
    # sync has no window. With this one, ab accepts any number of steps from 6 on.
    return Entry("sync", "sync", out / "sync", [*job, f"{PREFIX}.max_staleness=0"], steps, seeds)


def until(curves: BySeed, step: int) -> BySeed:
    def cut(curve: ScoreCurve) -> ScoreCurve:
        if step not in curve.steps:
            sys.exit(f"There is no validation at step {step}. Choose --steps that trainer.test_freq divides.")
        end = curve.steps.index(step) + 1
        return ScoreCurve(curve.steps[:end], curve.scores[:end], curve.seconds[:end], curve.training_seconds[:end])

    return {seed: cut(curve) for seed, curve in curves.items()}


def _score_cells(entry: Entry, scores: BySeed, sync: BySeed, step: int) -> list[str]:
    at_step = until(scores, step)
    quality, gap = quality_of(at_step), None if entry.arm == "sync" else difference(at_step, sync)
    interval = "" if gap is None or gap.low is None else f" ({gap.low:+.3f} to {gap.high:+.3f})"
    return [
        str(quality.seeds),
        f"{quality.mean.scores[0]:.3f}",
        f"{quality.mean.scores[-1]:.3f} ({quality.lowest[-1]:.3f}–{quality.highest[-1]:.3f})",
        f"{gap.mean:+.3f}{interval}: {gap.outcome}" if gap else "-",
    ]


def _time_cells(scores: BySeed, sync: BySeed) -> list[str]:
    time = time_to_score(scores, sync)
    if time is None or time.step is None:
        return ["not reached" if time else "-", "-", "-"]
    return [
        str(time.step),
        f"{time.seconds:.0f} ({time.share_of_sync:.0%})",
        f"{time.training_seconds:.0f} ({time.training_share_of_sync:.0%})",
    ]


def print_tables(summaries: list[tuple[Entry, ArmSummary]]) -> None:
    """The first entry is sync's."""
    scores = {entry.name: scores_by_seed(summary, entry.steps) for entry, summary in summaries}
    sync, step = scores["sync"], summaries[0][0].steps
    rows = [["Arm", "Seeds", "Before", f"At step {step} (range)", "Less sync's (95% interval)"]]
    rows[0] += ["Reaches sync's score at step", "Seconds", "Without validation", "Tokens/s", "Token age", "Warnings"]
    rows[0].append(f"Tokens generated by step {step}")
    for entry, summary in summaries:
        own = scores[entry.name]
        speed = [f"{summary.tokens_per_s:,.0f}", f"{summary.token_age_high or 0:.1f}", entry.warnings(summary)]
        speed.append(entry.generated_tokens(summary, step))
        rows.append([entry.name, *_score_cells(entry, own, sync, step), *_time_cells(own, sync), *speed])
    _print_table(rows)

    means = {name: quality_of(curves).mean for name, curves in scores.items()}
    steps = sorted({step for mean in means.values() for step in mean.steps})
    rows = [["Mean score at step", *map(str, steps)]]
    for name, mean in means.items():
        cells = {step: f"{score:.3f}" for step, score in zip(mean.steps, mean.scores, strict=True)}
        rows.append([name, *(cells.get(step, "") for step in steps)])
    _print_table(rows)


def _print_table(rows: list[list[str]]) -> None:
    for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]):
        print("|", " | ".join(row), "|")
    print(flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (toy, pretrained, harder, tuning)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("overrides", nargs="*", help="added to the job of every arm")
    parser.add_argument("--out", type=lambda text: Path(text).absolute(), default="runs/learning")
    parser.add_argument("--seeds", type=int, help="default: 5 for toy, 1 for tuning, and else 3")
    parser.add_argument("--steps", type=int, help="of sync, and at which the arms are compared")
    parser.add_argument("--windows", type=int, nargs="+", default=[1, 4, 8], help="for toy")
    parser.add_argument("--verl-modes", nargs="*", choices=VERL_MODES, default=VERL_MODES, help="for pretrained")
    parser.add_argument("--select", nargs="*", default=["informative", "all"], help="for harder")
    parser.add_argument("--task", choices=["pretrained", "harder"], default="pretrained", help="for tuning")
    options = parser.parse_intermixed_args()
    entries = list(parts[options.part](options))
    # Seed by seed, so that a machine whose speed drifts favours no arm.
    for seeds in range(1, entries[0].seeds + 1):
        summaries = [(entry, entry.run(seeds)) for entry in entries]
        print(f"## {options.part}, after seed {seeds}\n")
        print_tables(summaries)


if __name__ == "__main__":
    main()
