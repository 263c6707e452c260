"""One real Ray cluster of two nodes, each with simulated cards and a ledger of its own.

Ray contacts outside addresses as it starts unless every switch below is set. So pytest's process
never imports it: a driver process does, with those switches, in a network namespace if possible.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from support import simulator_as_the_driver
from tenants import Process

T4 = "15636365312 15531507712 40 7.5 -5 Tesla T4"
# The process namespace ends whatever the cluster leaves running.
NAMESPACES = [
    *("unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"),
    *("sh", "-c", 'ip link set lo up && "$@"', "sh"),
]
START = """
import json, os, signal, subprocess, sys, time
import ray
from ray.cluster_utils import Cluster
import gpustream, gpustream.ray

cluster = Cluster()
common = dict(node_ip_address="127.0.0.1", object_store_memory=80 << 20, num_cpus=2)

def add_node(name, variables, **options):
    before = dict(os.environ)
    os.environ.update(variables, GPUSTREAM_SIM_HOST=f"{folder}/{name}")
    os.environ.update(GPUSTREAM_LEDGER=f"{folder}/{name}/ledger")
    try:
        return cluster.add_node(resources={name: 100}, **common, **options)
    finally:
        os.environ.clear()
        os.environ.update(before)

big = add_node("big", {}, num_gpus=1, include_dashboard=False, no_monitor=True)
small = add_node("small", small_variables, num_gpus=2)
ray.init(cluster.address, log_to_driver=False, runtime_env=job_env)

def on(node, **options):
    return dict(resources={node: 1}, num_cpus=0, runtime_env=gpustream.ray.runtime_env(), **options)

def command(*words, **variables):
    done = subprocess.run(
        [sys.executable, "-m", "gpustream", *words],
        capture_output=True, text=True, env=os.environ | variables,
    )
    return done.returncode, done.stdout, done.stderr

def cap_in_mib():
    with gpustream.Runtime() as runtime:
        return runtime[0].memory_limit_bytes >> 20, os.getpid()

def take_at_the_driver(mib):
    import ctypes
    cuda, context, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
    def call(name, version, *arguments):
        found = ctypes.c_void_p()
        cuda.cuGetProcAddress_v2(name.encode(), ctypes.byref(found), version, 0, None)
        return ctypes.CFUNCTYPE(ctypes.c_int)(found.value)(*arguments)
    call("cuInit", 2000, 0), call("cuDevicePrimaryCtxRetain", 7000, ctypes.byref(context), 0)
    call("cuCtxSetCurrent", 4000, context)
    return call("cuMemAlloc", 3020, ctypes.byref(address), ctypes.c_size_t(mib << 20))

def top():
    return json.loads(command("top", "--ray", cluster.address, "--json")[1])

@ray.remote
class Holder:
    def hold(self, nbytes):
        self.runtime = gpustream.Runtime([gpustream.Slice(nbytes)])
        return os.getpid()

    def evaluate(self, expression):
        return eval(expression)
"""


def can_make_namespaces():
    tools = all(map(shutil.which, ["unshare", "ip"]))
    return tools and subprocess.run([*NAMESPACES, "true"], capture_output=True).returncode == 0


@pytest.fixture(scope="session")
def folder():
    with tempfile.TemporaryDirectory(dir="/tmp", prefix="ray") as name:  # sockets' paths are short
        for part in ("home", "big", "small", "small/modules"):
            Path(name, part).mkdir()
        yield Path(name)


@pytest.fixture(scope="session")
def driver(folder):
    """Runs code in the cluster's driver, which has the names of `START`."""
    # Without this file Ray asks cloud metadata servers where it is, even with statistics off.
    (folder / "home/ray_bootstrap_config.yaml").write_text("{}")
    switches = {
        "HOME": str(folder / "home"),
        "RAY_TMPDIR": str(folder),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or it finds its address through 8.8.8.8
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "file:///dev/null",
    }
    patience = {
        "GPUSTREAM_RAY_TIMEOUT_S": "200",
        "RAY_raylet_start_wait_time_s": "200",
        "RAY_worker_register_timeout_seconds": "200",
        "RAY_agent_register_timeout_ms": "200000",
        "RAY_memory_monitor_refresh_ms": "0",
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
    }
    inherited = simulator_as_the_driver(folder)
    env = {k: v for k, v in inherited.items() if not k.startswith(("RAY_", "TF_", "CUDA_"))}
    search_path = filter(None, [str(folder / "small/modules"), env.get("PYTHONPATH")])
    small = {
        "GPUSTREAM_SIM_GPUS": f"{T4};{T4}",
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        "PYTHONPATH": os.pathsep.join(search_path),
    }
    before = ["setsid", *(NAMESPACES if can_make_namespaces() else [])]
    process = Process(before, env | switches | patience)
    with process.popen:
        try:
            process(f"""
                import os
                folder, small_variables = {str(folder)!r}, {small!r}
                job_env = dict(worker_process_setup_hook=lambda: os.environ.update(HOOK="ran"))
            """)
            process(START)
            yield process
            process("ray.shutdown(); cluster.shutdown()")
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
