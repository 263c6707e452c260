"""`validate` on several hosts, and its reports for CI."""

import json
from pathlib import Path

import pytest

from gpustream.errors import NoDriverError
from gpustream.loading import read_configs
from gpustream.planning.fleet import check_all
from gpustream.planning.gpus import describe_host
from gpustream.planning.model import Host

BIG = """\
allow_soft_placement: true
gpu_options {
  visible_device_list: "0"
  experimental { virtual_devices {
    memory_limit_mb: [4096, 16384]
  } }
}
"""


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GITHUB_WORKSPACE", raising=False)
    (tmp_path / "big.pbtxt").write_text(BIG)
    (tmp_path / "grow.pbtxt").write_text("gpu_options { allow_growth: true }")


def results(outcome):
    return json.loads(outcome.stdout)["results"]


@pytest.mark.parametrize(
    "words",
    [
        "big.pbtxt grow.pbtxt --each t4 l4 --json",
        "big.pbtxt grow.pbtxt --json --each t4 --each l4",
        "big.pbtxt --each=t4 l4 --json grow.pbtxt",
        "--json --each t4 l4 -- big.pbtxt grow.pbtxt",
        "--json --env A=1 --each t4 l4 big.pbtxt grow.pbtxt",  # as pre-commit calls it
        "--each t4 l4 t4 --format json big.pbtxt grow.pbtxt",
    ],
)
def test_each_config_gets_a_result_on_each_host(cli, words):
    outcome = cli("validate", *words.split())
    assert outcome.code == 1
    assert [(each["source"], each["host"], each["ok"]) for each in results(outcome)] == [
        ("big.pbtxt", "t4", False),
        ("big.pbtxt", "l4", True),
        ("grow.pbtxt", "t4", True),
        ("grow.pbtxt", "l4", True),
    ]


def test_a_file_that_could_be_a_host_or_a_config_is_not_guessed_at(cli, tmp_path):
    listing = "# GPU 0: NVIDIA L4 (UUID: GPU-1)\n"
    (tmp_path / "both.pbtxt").write_text(listing + BIG)
    (tmp_path / "node.txt").write_text(listing[2:])
    assert cli("validate", "--each", "l4", "node.txt", "big.pbtxt").code == 0
    outcome = cli("validate", "--each", "t4", "both.pbtxt", "grow.pbtxt")
    assert (outcome.code, "put -- before" in outcome.stderr) == (2, True)


def test_a_host_may_have_several_cards_and_all_get_the_variables(cli):
    words = "grow.pbtxt --each t4,l4 l4,l4,t4 --env CUDA_VISIBLE_DEVICES=1 --json"
    found = results(cli("validate", *words.split()))
    assert [[gpu["name"] for gpu in each["gpus"]] for each in found] == [["NVIDIA L4"]] * 2


def test_the_table_follows_the_findings(cli):
    outcome = cli("validate", "big.pbtxt", "grow.pbtxt", "gone.pbtxt", "--each", "t4", "l4")
    assert outcome.code == 2
    assert "memory_limit_mb (line 5) on t4\n" in outcome.stdout
    assert outcome.stdout.endswith(
        "CONFIG      t4                          l4\n"
        "big.pbtxt   FAILED (limits-exceed-gpu)  ok\n"
        "grow.pbtxt  ok                          ok\n"
        "gone.pbtxt  FAILED (unreadable)         FAILED (unreadable)\n"
        "\n3 configs on 2 hosts: 3 FAILED\n"
    )
    assert outcome.stderr.count("gone.pbtxt: cannot be read") == 1


def test_many_hosts_become_the_rows(cli):
    hosts = ["t4", "l4", "a10g", "h200", "rtx3090", "rtx4090", "none"]
    lines = cli("validate", "grow.pbtxt", "--each", *hosts).stdout.splitlines()
    assert lines[-10].split() == ["HOST", "grow.pbtxt"]
    assert lines[-3].split() == ["none", "ok", "(1", "warning)"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--each t4 l5", "'l5' is neither"),
        ("--each t4 --gpu l4", "takes no --gpu"),
        ("--each t4 --live", "takes no --gpu"),
        ("--gpu t4 --format xml", "one of text, json, github"),
        ("--gpu t4 --format github --json", "give one"),
    ],
)
def test_calls_that_cannot_be_understood(cli, words, cause):
    outcome = cli("validate", "grow.pbtxt", *words.split())
    assert (outcome.code, outcome.stdout) == (2, "")
    assert cause in outcome.stderr


def test_a_host_that_cannot_be_described_fails_alone():
    hosts = {"a": Host(describe_host("l4"), {}), "b": NoDriverError("no driver")}
    ((good, bad),) = check_all(read_configs("big.pbtxt"), hosts)
    assert (good.plan.ok, bad.plan.ok, bad.failure) == (True, False, hosts["b"])
    assert [each.code for each in bad.plan.findings] == ["host-unavailable"]


@pytest.mark.parametrize(
    ("words", "unchecked"),
    [
        ("big.pbtxt --gpu l4 --gpu t4", "GPU 1 (Tesla T4)"),
        ("big.pbtxt --gpu l4,t4,t4", "GPU 1, 2 (Tesla T4)"),
        ("big.pbtxt --gpu t4,l4 --env CUDA_VISIBLE_DEVICES=1", "GPU 0 (Tesla T4)"),
        ("grow.pbtxt --gpu l4 --gpu t4", None),
        ("big.pbtxt --gpu l4", None),
    ],
)
def test_cards_that_a_config_leaves_unused_are_named(cli, words, unchecked):
    outcome = cli("validate", *words.split(), "--strict")
    assert outcome.code == 0
    for said in (f": {unchecked}.", "use --each", "not every GPU was checked"):
        assert (said in outcome.stdout) == bool(unchecked)


def test_each_config_of_a_manifest_gets_a_result_with_its_own_environment(cli):
    manifest = Path(__file__).parents[2] / "examples/serving.yaml"
    found = results(cli("validate", manifest, "--gpu", "t4", "--json"))
    assert [
        (each["place"], [(finding["code"], finding["line"]) for finding in each["findings"]])
        for each in found
    ] == [
        ("ConfigMap tagger, key session.config", [("limits-exceed-gpu", 11)]),
        ("Deployment ranker, container serving", [("variable-malformed", 33)]),
    ]


def test_configs_of_one_file_are_told_apart_and_one_may_be_refused_alone(cli, tmp_path):
    flags = "tensorflow_model_server --per_process_gpu_memory_fraction="
    (tmp_path / "run.sh").write_text(f"#!/bin/sh\n{flags}0.5\n{flags}$SHARE\n{flags}0.25\n")
    outcome = cli("validate", "run.sh", "--each", "t4")
    assert outcome.code == 2
    assert outcome.stdout.splitlines()[-5:-2] == [
        "run.sh at line 2  ok",
        "run.sh at line 3  FAILED (unreadable)",
        "run.sh at line 4  ok",
    ]


def test_findings_have_lines(cli, tmp_path):
    (tmp_path / "s.toml").write_text('[[slice]]\nname = "a"\n\n[[slice]]\nsms = 400\n')
    (tmp_path / "bad.pbtxt").write_text("gpu_options {\n  allow_grwth: true\n}\n")
    found = results(cli("validate", "big.pbtxt", "s.toml", "bad.pbtxt", "--gpu", "t4", "--json"))
    assert [(each["findings"][0]["code"], each["findings"][0]["line"]) for each in found] == [
        ("limits-exceed-gpu", 5),
        ("sms-exceed-gpu", 5),
        ("unreadable", 2),
    ]


def test_github_gets_one_annotation_a_finding(cli):
    outcome = cli("validate", "big.pbtxt", "--each", "t4", "l4", "--format", "github")
    error, *verdicts = outcome.stdout.splitlines()
    assert outcome.code == 1
    assert error.startswith(
        "::error file=big.pbtxt,line=5,title=gpustream limits-exceed-gpu::big.pbtxt on t4: "
    )
    assert "%0AFix: Use at most" in error
    assert verdicts == [
        "gpustream: big.pbtxt on t4: FAILED (1 error)",
        "gpustream: big.pbtxt on l4: ok (TensorFlow accepts it)",
    ]
    words = "grow.pbtxt --each t4 l4 --format github --env TF_FORCE_GPU_ALLOW_GROWTH=1"
    warning, _, _ = cli("validate", *words.split()).stdout.splitlines()
    assert warning.startswith("::warning file=grow.pbtxt,")
    assert "::grow.pbtxt on every host: TF_FORCE_GPU_ALLOW_GROWTH: " in warning


def test_github_paths_are_escaped_and_from_the_repositorys_root(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_WORKSPACE", str(tmp_path.parent))
    (tmp_path / "::a,100%.pbtxt").write_text(r'device_count { key: "\n::error::x" value: 1 }')
    outcome = cli("validate", "::a,100%.pbtxt", "--gpu", "t4", "--format", "github")
    warning, verdict = outcome.stdout.splitlines()
    assert warning.startswith(f"::warning file={tmp_path.name}/%3A%3Aa%2C100%25.pbtxt,line=1,")
    assert verdict.startswith("gpustream: ")
