import json
from pathlib import Path

import pytest

from gpustream import Slice
from gpustream.runtime import live
from support import MIB, fresh_host, leaks

EXAMPLE = Path(__file__).parents[2] / "examples" / "serve-and-batch.pbtxt"


def failures(report):
    return [(check.name, check.device) for check in report.checks if not check.ok]


def test_the_example_is_proved_through_the_command(cli, simulate):
    host = ["--simulate", simulate] if simulate else []
    outcome = cli("validate", EXAMPLE, "--live", "--sms", "/GPU:0=16", "--json", *host)
    report = json.loads(outcome.stdout)["results"][0]["live"]
    assert (outcome.code, report["ok"], report["simulated"]) == (0, True, bool(simulate))
    per_device = ["priority", "busy-then-idle", "partition", "fill", "data", "cap"]
    expected = ["open", *(name for name in per_device for _ in range(2)), "memory-returned"]
    assert [check["name"] for check in report["checks"]] == expected


def test_a_whole_card_is_filled_and_nothing_is_left():
    host = fresh_host()
    report = live.prove({}, simulate=host)
    assert report.ok
    assert report.plan.devices[0].memory_limit_bytes > 75_000 * MIB
    assert (leaks(host), host.take_violations()) == ({}, [])


def test_growing_devices_that_do_not_fit_together_fail():
    report = live.prove([Slice("9GiB", grow=True), Slice("9GiB", grow=True)], simulate="t4")
    assert failures(report) == [("fill", "/device:GPU:1"), ("cap", "/device:GPU:1")]


def test_memory_that_another_process_holds_fails_the_opening():
    host = fresh_host("t4")
    host.set_foreign_bytes(10_000 * MIB)
    assert failures(live.prove(EXAMPLE, simulate=host)) == [("open", None)]


def test_a_failed_call_fails_its_own_check_and_the_others_go_on():
    host = fresh_host()
    host.fail("cuStreamGetPriority")
    assert failures(live.prove(EXAMPLE, simulate=host)) == [("priority", "/device:GPU:0")]


def test_lost_data_is_seen(monkeypatch):
    monkeypatch.setattr(live.core, "write_at", lambda *arguments: None)
    assert failures(live.prove([Slice("8MiB")], simulate="t4")) == [("data", "/device:GPU:0")]


def test_overlapping_partitions_are_seen(monkeypatch):
    monkeypatch.setattr(live, "read_sm_ids", lambda device, kernels: {0})
    report = live.prove([Slice("8MiB", sms=8), Slice("8MiB")], simulate="t4")
    assert {name for name, _ in failures(report)} == {"partition"}


def test_memory_that_does_not_come_back_is_seen(monkeypatch):
    kept = []
    write_at = live.core.write_at
    monkeypatch.setattr(live.core, "write_at", lambda *a: (kept.append(a[0]), write_at(*a)))
    report = live.prove([Slice("8MiB")], simulate=fresh_host())
    assert failures(report) == [("memory-returned", None)]


def test_a_plan_with_errors_opens_nothing():
    report = live.prove([Slice("8MiB", priority=3)], simulate="t4")
    assert (report.ok, report.checks) == (False, ())


def test_findings_are_left_to_the_report(caplog):
    report = live.prove([Slice("2GiB"), Slice("14GiB", grow=True)], simulate="t4")
    assert "warning" in {finding.severity for finding in report.plan.findings}
    assert caplog.text == ""


@pytest.mark.parametrize("call", ["cuStreamQuery", "cuEventRecord", "cuEventQuery"])
@pytest.mark.parametrize("nth", [1, 2, 3])
def test_a_failed_wait_unloads_no_kernel_that_is_still_queued(call, nth):
    host = fresh_host("t4")
    host.fail(call, nth=nth)
    live.prove([Slice("8MiB", sms=8), Slice("8MiB")], simulate=host)
    assert host.cancel_failures() == 0
    assert (leaks(host), host.take_violations()) == ({}, [])
