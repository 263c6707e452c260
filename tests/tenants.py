"""Other processes for tests of tenants: each runs the lines of Python that it is sent."""

import ast
import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

from gpustream.host.survey import survey

SERVER = """
import ast, os, sys
replies = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
names = {"__name__": "__main__"}
for line in sys.stdin:
    *steps, last = ast.parse(ast.literal_eval(line)).body
    if not isinstance(last, ast.Expr):
        steps, last = [*steps, last], ast.parse("None").body[0]
    try:
        exec(compile(ast.Module(steps, []), "<sent>", "exec"), names)
        reply = True, eval(compile(ast.Expression(last.value), "<sent>", "eval"), names)
    except Exception as error:
        reply = False, f"{type(error).__name__}: {error}"
    print(repr(reply), file=replies, flush=True)
"""

# What a process needs to call the driver, as a program in any language would.
DRIVER_CALLS = f"""
import ctypes, os, sys, time
sys.path.append({str(Path(__file__).parent)!r})
from cuda.bindings import driver as cu

MIB = 1 << 20

def ok(answer):
    code, *values = answer
    assert code == 0, code
    return values[0] if len(values) == 1 else values or None

def start(gpu=0):
    ok(cu.cuInit(0))
    ok(cu.cuCtxSetCurrent(ok(cu.cuDevicePrimaryCtxRetain(gpu))))

def take(mib):
    code, address = cu.cuMemAlloc(int(mib * MIB))
    assert code in (0, 2), code
    return None if code else int(address)

def free(address):
    ok(cu.cuMemFree(address))

def info():
    return tuple(size // MIB for size in ok(cu.cuMemGetInfo()))

def refusal():
    from gpustream.host.preload import loaded
    return loaded().gpustream_take_refusal().decode()
"""


class Failed(Exception):
    """What was sent raised. The text is the error's class and message."""


class Process:
    def __init__(self, before, env):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.popen = subprocess.Popen(
            [*before, sys.executable, "-c", SERVER], env=env, text=True, **pipes
        )
        self.pid = self.popen.pid

    def __call__(self, code):
        """The value of the last line, which must be a literal."""
        self.send(code)
        return self.receive()

    def send(self, code):
        print(repr(textwrap.dedent(code)), file=self.popen.stdin, flush=True)

    def receive(self):
        went_well, value = ast.literal_eval(self.popen.stdout.readline())
        if not went_well:
            raise Failed(value)
        return value

    def stop(self):
        self.popen.send_signal(signal.SIGSTOP)
        os.waitpid(self.pid, os.WUNTRACED)

    def resume(self):
        self.popen.send_signal(signal.SIGCONT)

    def kill(self):
        self.popen.kill()
        self.popen.wait()

    def finish(self):
        """Lets it exit by itself, and returns the code."""
        self.popen.stdin.close()
        return self.popen.wait(120)


class Tenants(contextlib.ExitStack):
    def python(self, *before, env=None):
        process = Process(before, env)
        self.enter_context(process.popen)
        self.callback(process.kill)
        return process

    def run(self, *options, env=None):
        """Under `gpustream run OPTIONS`."""
        return self.python(sys.executable, "-m", "gpustream", "run", *options, "--", env=env)

    def job(self, *options, env=None):
        """Under `gpustream run OPTIONS`, with a context and the names of DRIVER_CALLS."""
        process = self.run(*options, env=env)
        process(DRIVER_CALLS + "start()")
        return process

    def sibling(self, job):
        """Another process of that job, as one of its children would be."""
        process = self.python(env=job("import os; dict(os.environ)"))
        process(DRIVER_CALLS + "start()")
        return process

    def runtime(self, name, memory="1GiB", priority=0, grow=True):
        """With `runtime` and its one `device` open on a simulated H100."""
        process = self.python()
        process(f"""
            from gpustream import Runtime, Slice
            piece = Slice({memory!r}, priority={priority!r}, grow={grow})
            runtime = Runtime([piece], simulate="h100-80gb", tenant={name!r})
            device = runtime[0]
        """)
        return process


def listed(key="limit_bytes"):
    """Each tenant's name, with one of its figures."""
    return {tenant["name"]: tenant[key] for tenant in survey()["tenants"]}


def keepers(ledger):
    """The process ids of the keepers that use this ledger."""
    found = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            variables = path.read_bytes()
            if b"GPUSTREAM_KEEPER=" in variables and f"={ledger}\0".encode() in variables:
                found.append(int(path.parent.name))
    return found


def eventually(condition, timeout_s=60):
    """The first true result. The time allows for a busy machine."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result
