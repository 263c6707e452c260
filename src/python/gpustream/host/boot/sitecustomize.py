"""Found through PYTHONPATH by each Python under `gpustream run`, of any installation or version.

It arms one that has gpustream. One that has not may run, but may not import a GPU library.
"""

import os
import sys


class _Refusal:
    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name in ("torch", "cupy", "tensorflow", "jax"):
            raise RuntimeError(
                f"`gpustream run` cannot cap {name} in {sys.executable}. Install gpustream there."
            )


def _arm() -> None:
    try:
        from gpustream.host.arming import arm
    except ImportError:
        sys.meta_path.insert(0, _Refusal())
    else:
        arm()


def _run_the_one_that_this_hides() -> None:
    this = sys.modules.pop(__name__)
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]  # noqa: PTH120
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


if os.environ.get("GPUSTREAM_TENANT"):
    _arm()
_run_the_one_that_this_hides()
