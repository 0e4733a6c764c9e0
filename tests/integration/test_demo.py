"""The command of `make demo`."""

import shlex
import subprocess
import sys

from processes import REPOSITORY, start_process, wait_for_exit
from run_checks import assert_run_complete

from raysfda import api


def test_demo_improves_both_targets(tmp_path):
    recipe = subprocess.check_output(["make", "--dry-run", "--no-print-directory", "demo"], cwd=REPOSITORY, text=True)
    _, script, *arguments = shlex.split(recipe.splitlines()[-1])
    command = [sys.executable, REPOSITORY / script, *arguments]
    with start_process(
        command, tmp_path / "demo.log", {"MLFLOW_TRACKING_URI": "", "OMP_NUM_THREADS": "2"}, tmp_path
    ) as process:
        wait_for_exit(process)
    result = api.load_result(next(tmp_path.glob("runs/demo-conmix-*")))
    assert_run_complete(result, trial_count=4)
    assert not result.student_rejection
    for target in result.targets.values():
        assert min(target.accuracy["teacher"], target.accuracy["student"]) > target.accuracy["source"] + 20
