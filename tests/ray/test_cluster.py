"""The tests share one cluster, and the last of them kill a node of it."""

import json
from importlib.util import find_spec

import pytest

from support import MIB
from tenants import Failed, eventually, listed

pytestmark = [
    pytest.mark.ray,
    pytest.mark.skipif(not find_spec("ray"), reason="needs Ray"),
    pytest.mark.timeout(900),
]

H100_MIB, T4_MIB = 81079, 14912
QUARTER_MIB = H100_MIB // 4 - 520
TOO_BIG_FOR_A_T4 = """gpu_options {
  visible_device_list: "0" experimental { virtual_devices { memory_limit_mb: 20000 } }
}"""


def validate(driver, folder):
    (folder / "config.pbtxt").write_text(TOO_BIG_FOR_A_T4)
    words = ["validate", str(folder / "config.pbtxt"), "--json", "--ray"]
    code, stdout, stderr = driver(f"command(*{words}, cluster.address)")
    assert stdout, stderr
    results = {result["host"]: result for result in json.loads(stdout)["results"]}
    big, small = (results[f"127.0.0.1/{driver(f'{n}.node_id')[:8]}"] for n in ("big", "small"))
    return code, big, small


class TestFourQuarters:
    @pytest.fixture(scope="class")
    @staticmethod
    def pids(driver):
        yield driver(f"""
            actors = [Holder.options(**on("big", num_gpus=0.25, name=n)).remote() for n in "abcd"]
            ray.get([actor.hold.remote({QUARTER_MIB * MIB}) for actor in actors])
        """)
        driver("[ray.kill(actor) for actor in actors]")

    def test_they_fit_and_none_can_take_more(self, driver, pids):
        with pytest.raises(
            Failed, match=rf"OutOfMemoryError.*(?s:.*)limited to {QUARTER_MIB:,} MiB"
        ):
            driver(
                "ray.get(actors[0].evaluate.remote('self.runtime.set_memory_limits({0: \"25%\"})'))"
            )

    def test_the_jobs_own_setup_hook_still_runs(self, driver, pids):
        assert driver("ray.get(actors[0].evaluate.remote('os.environ[\"HOOK\"]'))") == "ran"

    def test_top_lists_every_node(self, driver, pids):
        report = driver("top()")
        assert [(t["name"], t["pid"], t["limit_bytes"]) for t in report["tenants"]] == [
            (name, pid, QUARTER_MIB * MIB) for name, pid in zip("abcd", pids, strict=True)
        ]
        assert [node["error"] for node in report["nodes"]] == [None, None]
        assert {t["node"] for t in report["tenants"]} == {f"127.0.0.1/{driver('big.node_id')[:8]}"}

    def test_validate_sees_each_node_and_disturbs_nobody(self, driver, folder, pids):
        code, big, small = validate(driver, folder)
        assert (code, big["findings"]) == (0, [])
        assert small["findings"][0]["code"] == "limits-oversubscribed"
        assert [gpu["name"] for gpu in small["gpus"]] == ["Tesla T4"] * 2
        assert (big["devices"][0]["grow"], small["devices"][0]["grow"]) == (False, True)
        assert driver("ray.get([a.evaluate.remote('os.getpid()') for a in actors])") == pids


def test_a_reused_worker_gets_each_tasks_fraction_and_holds_nothing_between(
    driver, folder, monkeypatch
):
    first, second = driver("""
        task = ray.remote(cap_in_mib)
        [ray.get(task.options(**on("big", num_gpus=share)).remote()) for share in (0.25, 0.5)]
    """)
    assert (first[0], second[0], second[1]) == (QUARTER_MIB, H100_MIB // 2 - 520, first[1])
    monkeypatch.setenv("GPUSTREAM_LEDGER", str(folder / "big/ledger"))
    eventually(lambda: listed() == {})
    assert driver(f"os.path.exists('/proc/{first[1]}')")
    with pytest.raises(Failed, match="has no share of a GPU"):
        driver('ray.get(task.options(**on("big")).remote())')


def test_a_reused_worker_whose_gpu_changed_says_so(driver):
    cap_mib, _ = driver("""
        task = ray.remote(cap_in_mib)
        result = ray.get(task.options(**on("small", num_gpus=0.5)).remote())
        result
    """)
    assert cap_mib == T4_MIB // 2 - 100
    driver("""
        group = ray.util.placement_group([{"GPU": 0.75, "small": 1}])  # takes that GPU
        assert group.wait(200)
    """)
    try:
        with pytest.raises(Failed, match=r"ConflictError: .* GPUs '1'.*with '0'.*max_calls=1"):
            driver('ray.get(task.options(**on("small", num_gpus=0.5)).remote())')
    finally:
        driver("ray.util.remove_placement_group(group)")


def test_memory_is_a_cap_apart_from_the_fraction_and_holds_at_the_driver(driver):
    codes = driver("""
        options = on("big", num_gpus=0.01) | {"runtime_env": gpustream.ray.runtime_env("30GiB")}
        task = ray.remote(max_calls=1)(lambda: list(map(take_at_the_driver, [31 << 10, 30 << 10])))
        ray.get(task.options(**options).remote())
    """)
    assert codes == [2, 0]


def test_a_whole_job_is_capped(driver):
    job = """if True:
        import sys, ray, gpustream.ray
        ray.init(sys.argv[1], runtime_env=gpustream.ray.runtime_env())
        @ray.remote(num_gpus=0.125, resources={"big": 1})
        def cap():
            return gpustream.Runtime()[0].memory_limit_bytes >> 20
        print(ray.get(cap.remote()))
    """
    stdout = driver(f"subprocess.check_output([sys.executable, '-c', {job!r}, cluster.address])")
    assert int(stdout.split()[-1]) == H100_MIB // 8 - 520


def test_a_serve_deployment_is_capped(driver):
    cap_mib, _ = driver("""
        from ray import serve
        serve.start(proxy_location="Disabled")

        @serve.deployment(ray_actor_options=on("big", num_gpus=0.25))
        def model():
            return cap_in_mib()

        try:
            result = serve.run(model.bind(), route_prefix=None).remote().result()
        finally:
            serve.shutdown()
        result
    """)
    assert cap_mib == QUARTER_MIB


def test_a_node_that_lacks_gpustream_is_an_error(driver, folder):
    (folder / "small/modules/gpustream.py").write_text("raise ModuleNotFoundError('no gpustream')")
    try:
        with pytest.raises(Failed, match="no gpustream"):
            driver("""
                options = on("small", num_gpus=0.25)
                options["runtime_env"]["env_vars"]["A_NEW_WORKER"] = "1"
                ray.get(Holder.options(**options).remote().evaluate.remote("1"))
            """)
        code, big, small = validate(driver, folder)
    finally:
        (folder / "small/modules/gpustream.py").unlink()
    assert (code, big["ok"]) == (3, True)
    assert "gpustream is missing there" in small["findings"][0]["message"]


def test_a_cluster_that_does_not_answer_is_given_up(driver):
    code, _, stderr = driver("""
        import socket
        with socket.create_server(("127.0.0.1", 0)) as mute:
            address = "%s:%d" % mute.getsockname()
            result = command("top", "--ray", address, GPUSTREAM_RAY_TIMEOUT_S="2")
        result
    """)
    assert (code, "did not answer within 2 s" in stderr) == (3, True)


def test_a_silent_node_and_then_a_dead_one_is_reported_by_itself(driver):
    def errors():
        nodes = driver("connection.survey()['nodes']")
        return sorted(node["error"] or "" for node in nodes)

    driver("""
        from gpustream.host.ray_cluster import Cluster as Connection
        connection = Connection(cluster.address)
        raylet = small.all_processes["raylet"][0].process
    """)
    assert errors() == ["", ""]
    driver("connection.timeout_s = 3; raylet.send_signal(signal.SIGSTOP)")
    eventually(lambda: errors() != ["", ""])
    assert errors()[1].startswith(("the node did not answer within 3 s", "the node is dead"))

    driver("connection.close(); cluster.remove_node(small, allow_graceful=False)")
    eventually(lambda: driver("sum(node['Alive'] for node in ray.nodes())") == 1, timeout_s=200)
    code, stdout, _ = driver("command('top', '--ray', cluster.address)")
    assert (code, stdout.count("error: the node is dead"), stdout.count("No tenants")) == (1, 1, 1)
