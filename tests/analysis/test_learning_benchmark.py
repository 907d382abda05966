"""The learning benchmark takes hours, so what would end it midway is checked here."""

from pathlib import Path

from areal_verl.analysis.compare.summary import ArmSummary, RunSummary
from areal_verl.analysis.logs.measure import Curve, steps_needed
from areal_verl.analysis.logs.scores import ScoreCurve
from areal_verl.settings.schema import Settings
from benchmarks import learning, learning_task


def arm(name, steps, scores, step_s):
    seconds = [step * step_s for step in steps]
    curve = ScoreCurve(steps, scores, seconds, seconds, failed={5: 1})
    run = RunSummary(1, "finished", None, None, None, object(), Curve([], [], []), curve)
    return learning.Entry(name, name, Path(), [], steps[-1], seeds=1), ArmSummary([], [run], tokens_per_s=100.0)


def test_an_arm_is_scored_at_syncs_last_step_and_timed_beyond_it(capsys):
    sync = arm("sync", [0, 5, 10], [0.0, 0.3, 0.6], step_s=10)
    trailing = arm("colocate_async", [0, 5, 10, 12], [0.0, 0.2, 0.5, 0.7], step_s=5)
    learning.print_tables([sync, trailing])
    row = "| colocate_async | 1 | 0.000 | 0.500 (0.500–0.500) | -0.100: cannot tell | 12 | 60 (60%) |"
    assert row in capsys.readouterr().out


def test_ab_accepts_the_steps_of_the_pretrained_tasks():
    least = steps_needed(Settings().max_staleness, allow_short=True)
    assert min(map(learning.longer, [learning_task.STEPS, learning_task.STORY_STEPS])) >= least
