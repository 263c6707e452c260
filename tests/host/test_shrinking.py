"""Pages that a shrink leaves on the card are promised to nobody else until they have gone."""

from support import MIB
from tenants import eventually, listed

SHRINK = """
    from gpustream import Runtime, Slice
    slices = [Slice("256MiB"), Slice("8MiB")]
    serve, batch = runtime = Runtime(slices, simulate="h100-80gb", tenant="ranker")
    serve.allocate(256 << 20).__dlpack__(stream=-1)
    hold = runtime.simulator.hold(batch.stream)
    hold.__enter__()
    batch.allocate(8).fill(1)
    runtime.set_memory_limits({serve: "8MiB"})
"""
RUN_THE_WORK = "hold.__exit__(None, None, None)"


def test_the_ledger_keeps_them(tenants):
    process = tenants.python()
    process(SHRINK)
    assert listed() == {"ranker": 264 * MIB}
    process("runtime.set_memory_limits({serve: '16MiB'})")
    assert listed() == {"ranker": 264 * MIB}
    process(RUN_THE_WORK)
    eventually(lambda: listed() == {"ranker": 24 * MIB})


def test_they_count_against_a_process_cap(tenants):
    process = tenants.run("--memory", "264MiB")
    process(SHRINK)
    process("""
        from gpustream.host.cards import Gpu
        from gpustream.host.preload import ask
        room = lambda: int(ask("room", Gpu.described(0, runtime.plan.gpus[0]).encode()))
    """)
    assert process("room()") == 0
    process(RUN_THE_WORK)
    eventually(lambda: process("room()") == 248 * MIB)
