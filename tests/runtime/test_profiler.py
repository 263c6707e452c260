import os
import subprocess
import sys
from pathlib import Path

import pytest

from gpustream.runtime.core import core
from support import run_python


@pytest.mark.skipif(not core.CAN_NAME_STREAMS, reason="built without nvidia-nvtx")
def test_a_profiler_is_told_each_streams_device(tmp_path):
    listener = tmp_path / "listener.so"
    includes = [f"-I{folder}/nvidia/cu13/include" for folder in sys.path]
    source = Path(__file__).with_name("nvtx_listener.cpp")
    compiler = os.environ.get("CXX", "c++")
    subprocess.run([compiler, "-shared", "-fPIC", *includes, source, "-o", listener], check=True)
    program = """
        import sys
        from gpustream import Runtime, Slice

        serve, other = Runtime([Slice("8MiB", name="serve", sms=8), Slice("8MiB")], simulate="t4")
        streams = [serve.stream, serve.create_stream(), serve.upload_stream, *serve.copy_streams]
        print(*(hex(stream.handle) for stream in [*streams, other.stream]), file=sys.stderr)
    """
    done = run_python(program, env=os.environ | {"NVTX_INJECTION64_PATH": str(listener)})
    names = dict(line.split(" ", 1) for line in done.stdout.splitlines())
    shown = [names.get(handle) for handle in done.stderr.split()]
    assert shown == ["serve", "serve", "serve upload", "serve copy 0", "/device:GPU:1"]
