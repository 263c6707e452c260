"""Life inside someone's process: threads, garbage collection, fork and exit."""

import importlib.util
import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import gpustream
from gpustream import Runtime, Slice
from support import MIB, contents, fresh_host, leaks, run_python

SLICES = [Slice("16MiB", priority="high", sms=16), Slice("16MiB", grow=True)]


def short_and_long(short, long):
    return [short, pytest.param(long, marks=pytest.mark.soak)]


class Churn:
    """Threads use, free and close the same few objects, and reopen the Runtime under each other."""

    def __init__(self, host):
        self.host = host
        self.reopening = threading.Lock()
        self.runtime = Runtime(SLICES, simulate=host)
        device = self.runtime[0]
        self.streams = [device.create_stream() for _ in range(3)]
        self.events = [device.create_event() for _ in range(3)]
        self.buffers = [device.allocate(64) for _ in range(6)]

    def reopen(self):
        with self.reopening:
            self.runtime.close()
            # Streams of the last Runtime may still hold its SMs.
            self.runtime = Runtime([Slice("16MiB"), SLICES[1]], simulate=self.host)

    def round_trip(self, device, byte):
        buffer = device.allocate(256)
        buffer.fill(byte)
        assert contents(buffer) == bytes([byte]) * 256

    def urgently(self, device, buffer):
        with device.urgent():
            buffer.fill(1)

    def step(self, chance):
        device, slot = chance.choice(self.runtime.devices), chance.randrange(3)
        stream, event = self.streams[slot], self.events[slot]
        buffer, size = chance.choice(self.buffers), chance.choice([0, 64, 5000, MIB, 3 * MIB])

        def replace_stream():
            self.streams[slot] = new = device.create_stream()
            self.events[slot] = new.record()

        def replace_buffer(*on):
            self.buffers[chance.randrange(6)] = device.allocate(size, *on)

        common = [
            replace_buffer,
            lambda: replace_buffer(stream),
            lambda: buffer.fill(1, stream),
            lambda: buffer.record_stream(stream),
            lambda: buffer.view("uint8", (buffer.nbytes,)).__dlpack__(),
            lambda: stream.wait(event),
            lambda: stream.wait(device.stream),
            lambda: stream.record(),
            lambda: self.round_trip(device, chance.randrange(256)),
            lambda: self.urgently(device, buffer),
            lambda: device.pace(max_wait_s=0),
            replace_stream,
            stream.is_idle,
            stream.synchronize,
            event.is_done,
            event.synchronize,
            device.is_idle,
            device.memory_stats,
        ]
        rare = [
            buffer.free,
            stream.close,
            event.close,
            device.trim,
            device.synchronize,
            lambda: device.allocate_host(64),
            lambda: self.runtime.set_memory_limits({device: chance.choice([12, 16]) * MIB}),
        ]
        draw = chance.random()
        chance.choice([self.reopen] if draw < 0.001 else rare if draw < 0.1 else common)()

    def run(self, seed, steps):
        chance, done = random.Random(seed), 0
        for _ in range(steps):
            try:
                self.step(chance)
                done += 1
            except gpustream.ClosedError:
                with self.reopening:  # or most steps would be spent on a closed Runtime
                    pass
            except (gpustream.OutOfMemoryError, gpustream.ConfigError):
                pass
            except KeyError:  # a device of the Runtime before
                pass
        return done


@pytest.mark.filterwarnings("ignore:.*hardware queues")
@pytest.mark.parametrize("steps", short_and_long(24_000, 1_000_000))
def test_eight_threads_with_close_racing_use(steps):
    host = fresh_host()
    churn = Churn(host)
    with ThreadPoolExecutor(8) as pool:
        done = sum(pool.map(churn.run, range(8), [steps // 8] * 8))
    churn.runtime.close()
    del churn
    assert done > steps // 2
    assert (host.take_violations(), leaks(host)) == ([], {})


@pytest.mark.usefixtures("quick_collection")
def test_objects_can_go_in_any_order():
    host = fresh_host()
    for order in itertools.permutations(range(6)):
        runtime = Runtime(SLICES, simulate=host)
        stream = runtime[0].create_stream()
        buffer, pinned = runtime[0].allocate(64, stream), runtime[0].allocate_host(64)
        buffer.copy_from(pinned, stream)
        objects = [runtime, stream, buffer, buffer.view("uint8", 64), pinned, stream.record()]
        del runtime, stream, buffer, pinned
        for position in order:
            objects[position] = None
        assert (host.take_violations(), leaks(host)) == ([], {}), order


@pytest.mark.parametrize("cycles", short_and_long(600, 10_000))
def test_opening_and_closing_leaves_memory_flat(cycles):
    program = """
        import ctypes, gc, sys
        from gpustream import Runtime, Slice

        class Heap(ctypes.Structure):
            _fields_ = [("counts", ctypes.c_size_t * 10)]

        mallinfo = ctypes.CDLL(None).mallinfo2
        mallinfo.restype = Heap

        def bytes_after(cycles):
            for _ in range(cycles):
                slices = [Slice("8MiB", sms=16), Slice("8MiB", grow=True)]
                with Runtime(slices, simulate="h100-80gb") as runtime:
                    for device in runtime:
                        with device.urgent():
                            device.allocate(64).copy_from(device.allocate_host(64))
                        device.pace(max_wait_s=0)
            gc.collect()
            counts = mallinfo().counts
            return counts[4] + counts[7] + 16 * sys.getallocatedblocks()

        warm = bytes_after(300)
        print(bytes_after(int(sys.argv[1])) - warm)
    """
    done = run_python(program, cycles)
    assert done.stderr == ""
    assert int(done.stdout) < 32 * 1024  # one leaked object a cycle would be more


def test_a_forked_child_is_told_and_its_parent_stays_whole(simulate):
    program = """
        import gc, os, sys, warnings
        import gpustream

        warnings.simplefilter("ignore", DeprecationWarning)
        options = {"simulate": sys.argv[1] or None}
        runtime = gpustream.Runtime([gpustream.Slice("8MiB")], **options)
        device = runtime[0]
        buffer, pinned, event = device.allocate(4), device.allocate_host(4), device.stream.record()
        buffer.fill(9)
        device.pace()
        if os.fork() == 0:
            calls = [
                lambda: gpustream.Runtime(**options), lambda: device.allocate(4),
                lambda: buffer.fill(1), lambda: buffer.view("uint8", 4).__dlpack__(),
                lambda: device.upload_stream, device.create_stream, device.synchronize,
                device.memory_stats, device.pace, event.is_done, runtime.memory_stats,
            ]
            for call in calls:
                try:
                    call()
                except gpustream.DriverError as error:
                    assert "forked" in str(error)
                else:
                    sys.exit(f"{call} worked")
            runtime.close()
            del calls, call, runtime, device, buffer, pinned, event
            gc.collect()
            sys.exit(0)
        result = bytearray(4)
        status = os.wait()[1]
        buffer.copy_to(result)
        print(status, list(result))
    """
    done = run_python(program, simulate or "")
    assert (done.stdout, done.stderr) == ("0 [9, 9, 9, 9]\n", "")


def test_exit_with_live_objects_queued_work_and_daemon_threads(simulate):
    program = """
        import sys, threading, warnings
        import gpustream

        warnings.simplefilter("ignore")
        slices = [gpustream.Slice("64MiB", priority="high"), gpustream.Slice("64MiB", grow=True)]
        runtime = gpustream.Runtime(slices, simulate=sys.argv[1] or None)
        started = threading.Barrier(5)

        def work(device):
            for step in range(10**9):
                stream = device.create_stream()
                buffer = device.allocate(1 << 20, stream)
                with device.urgent():
                    buffer.copy_from(device.allocate_host(1 << 20), stream)
                device.pace()
                stream.record().synchronize()
                del buffer, stream
                device.trim()
                if step == 3:
                    started.wait()

        for device in runtime.devices * 2:
            threading.Thread(target=work, args=[device], daemon=True).start()
        kept = runtime[0].allocate(1 << 20)
        cycle = [kept.view("uint8", -1).__dlpack__(), runtime[1].allocate_host(8)]
        cycle.append(cycle)
        started.wait()
        kept.fill(1)
    """
    for _ in range(3):
        done = run_python(program, simulate or "")
        assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("own_gil", [False, True])
def test_a_subinterpreter_is_refused_the_core_and_the_main_one_keeps_it(own_gil):
    names = ("_interpreters", "_xxsubinterpreters")
    if not (module := next(filter(importlib.util.find_spec, names), None)):
        pytest.skip("this Python has no subinterpreters")
    program = '''
        import importlib, sys

        interpreters, own_gil = importlib.import_module(sys.argv[1]), sys.argv[2] == "True"
        attempt = f"""if True:
            import sys
            sys.path[:] = {sys.path}
            try:
                import gpustream._core
            except ImportError as error:
                print("subinterpreter" in str(error), flush=True)
        """
        for _ in range(2):  # before the main interpreter has it, and after
            if sys.argv[1] == "_interpreters":
                other = interpreters.create("isolated" if own_gil else "legacy")
            else:
                other = interpreters.create(isolated=own_gil)
            interpreters.run_string(other, attempt)
            interpreters.destroy(other)
            import gpustream
            print(gpustream.Runtime(simulate="t4")[0].allocate(8).nbytes, flush=True)
    '''
    done = run_python(program, module, own_gil)
    assert (done.stdout.split(), done.stderr) == (["True", "8"] * 2, "")
