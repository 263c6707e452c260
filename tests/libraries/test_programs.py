"""The examples and the manual's programs, as they ship."""

import contextlib
import io
import os
import re
import runpy
import sys
import warnings

import numpy as np
import pytest

from libraries.processes import in_own_process
from support import MANUAL, ROOT


def output_of(script):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(script), run_name="__main__")
    return output.getvalue()


def check_both_jobs_ran(output):
    """The examples check their answers against the CPU themselves."""
    assert "rows are over the cap" in output
    assert 256 < int(re.search(r"at most (\d+) MiB", output)[1]) <= 1024
    assert int(re.search(r"serve: (\d+) requests", output)[1]) > 1


@in_own_process
def test_the_cupy_example():
    del sys.modules["torch"]  # as in a program that has not imported it
    check_both_jobs_ran(output_of(ROOT / "examples/recommend_with_cupy.py"))


@in_own_process
def test_the_pytorch_example():
    output = output_of(ROOT / "examples/serve_and_train_with_pytorch.py")
    check_both_jobs_ran(output)
    first, last = map(float, re.search(r"loss (\S+) to (\S+)", output).groups())
    np.testing.assert_allclose(last, 0, atol=first / 2)


@in_own_process
def test_the_swapping_example():
    output = output_of(ROOT / "examples/serve_five_models.py")
    on_host = [int(mib) for mib in re.findall(r"has (\d+) MiB on the host", output)]
    assert len(on_host) == 5
    assert sum(on_host) >= 5 * 144 - 400


@pytest.mark.parametrize(
    "page",
    [page for page in MANUAL if "<!-- needs a GPU -->\n```python" in page.read_text()],
    ids=lambda page: page.name,
)
@in_own_process
def test_a_pages_programs_run(page):
    warnings.filterwarnings("ignore", ".* is simulated, so use")  # PyTorch is imported here
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    os.chdir(ROOT)
    exec("\n".join(blocks), {"__name__": "__main__"})
