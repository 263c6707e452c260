import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parent.parent / "scripts/free_threaded.py"


@pytest.mark.parametrize("failing", [[], ["python3.14t", "micromamba"]])
def test_it_says_that_it_is_skipped_where_the_interpreter_cannot_be_had(tmp_path, failing):
    scripts = tmp_path / "scripts"
    scripts.mkdir()
    for name in failing:
        (tmp_path / name).write_text("#!/bin/sh\nexit 1\n")
        (tmp_path / name).chmod(0o755)
    command = [sys.executable, shutil.copy(SCRIPT, scripts)]
    done = subprocess.run(command, env={"PATH": str(tmp_path)}, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith("SKIPPED: there is no python3.14t")
