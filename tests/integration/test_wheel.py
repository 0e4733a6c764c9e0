import subprocess
import sys
import zipfile

from processes import REPOSITORY

DATA_FILES = {
    "raysfda/search_spaces/conmix.yaml",
    "raysfda/search_spaces/presets/papers.yaml",
    "raysfda/report/page.html",
}


def test_wheel_contains_recipes_and_report_template(tmp_path):
    command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(command, cwd=REPOSITORY, check=True)
    assert set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist()) >= DATA_FILES
