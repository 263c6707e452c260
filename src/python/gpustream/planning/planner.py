"""From a config, a host's GPUs and its environment to a Plan."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

from gpustream._util.unreadable import Unreadable
from gpustream._util.wording import quote
from gpustream.errors import InputError
from gpustream.planning import containers, fields, mps, partitions
from gpustream.planning.devices import plan_devices, uses_unified_memory
from gpustream.planning.findings import Finding, Findings, by_severity
from gpustream.planning.gpus import HostSpec, describe_host
from gpustream.planning.model import Host, Plan, PlannedDevice
from gpustream.planning.selection import ENTRIES, count_cpus
from gpustream.planning.settings import Settings
from gpustream.planning.slices import Slice, plan_slices
from gpustream.planning.visibility import CONTAINER_MASK, CUDA_MASK, apply_masks

if TYPE_CHECKING:
    from gpustream.config.notices import ReadConfig
    from gpustream.config.schema import ConfigProto


def host_from(gpus: HostSpec | None, env: Mapping[str, str] | None) -> Host:
    """The host that the arguments of `plan` describe."""
    return Host(
        gpus=None if gpus is None else describe_host(gpus),
        env=_checked(os.environ if env is None else env),
        masked=env is None or env is os.environ,
    )


def _checked(env: object) -> dict[str, str]:
    if not isinstance(env, Mapping):
        raise InputError(f"env maps variables' names to their values, not {quote(env)}")
    for name, value in env.items():
        if not isinstance(name, str) or not isinstance(value, str):
            raise InputError(f"env holds text, as a shell does, not {quote(name)}: {quote(value)}")
    return dict(env)


def plan_for_slices(
    slices: Sequence[Slice] | None, host: Host, sms: Mapping[str, int] | None
) -> Plan:
    """The plan for Slices, or with None for one growing device a GPU."""
    return mps.with_limit_checked(partial(_plan_slices, slices, sms=sms), host)


def _plan_slices(slices: Sequence[Slice] | None, host: Host, sms: Mapping[str, int] | None) -> Plan:
    findings = Findings()
    host = apply_masks(host, findings)
    settings = Settings(None, host, findings)
    if slices is None:
        slices = [Slice(gpu=ordinal, grow=True) for ordinal in range(len(host.gpus or ()))]
    devices = _partition(plan_slices(slices, host, settings, findings), host, sms, findings)
    _report_host(None, host, findings)
    fields.report_not_acted_on(None, host, findings)
    refused = findings.refused_with_a_gpu
    return Plan(
        tensorflow_accepts=None if host.gpus is None else not refused,
        devices=() if refused else tuple(devices),
        findings=findings.by_severity(),
        gpus=host.gpus,
        settings=settings.all(),
    )


def plan_config(read: ReadConfig, host: Host, sms: Mapping[str, int] | None = None) -> Plan:
    """The plan for a config that has been read."""
    of_container = Findings()
    host = host_of(read, host, of_container)
    if read.slices is None:
        made = mps.with_limit_checked(partial(_plan_proto, on_host(read, host), sms=sms), host)
    else:
        made = plan_for_slices(read.slices, host, sms)
    findings = by_severity((*of_container.by_severity(), *made.findings))
    if of_container.has("cpu-image"):  # then the host is not to blame
        findings = tuple(each for each in findings if each.code not in ("no-gpu", "cpu-only"))
    made = dataclasses.replace(made, findings=with_lines(findings, read))
    object.__setattr__(made, "_graph_options", read.config.graph_options.SerializeToString())
    return made


def with_lines(findings: Iterable[Finding], read: ReadConfig) -> tuple[Finding, ...]:
    """Each finding with the line of `read`'s file that it is about."""
    sized = (f"slices[{index}].sms" for index, piece in enumerate(read.slices or ()) if piece.sms)
    paths = {"sms": next(sized, "")}
    return tuple(
        dataclasses.replace(each, line=each.line or read.line_of(paths.get(each.field, each.field)))
        for each in findings
    )


def _plan_proto(read: ReadConfig, host: Host, sms: Mapping[str, int] | None) -> Plan:
    config = read.config
    findings = Findings(reading_findings(read))
    host = apply_masks(host, findings)
    settings = Settings(config, host, findings)
    cpu_count = count_cpus(config, host, findings)
    fields.check_session(config, settings, findings)
    may_be_session_file = read.may_be_session_file or not _is_file(read)
    if may_be_session_file:
        fields.report_serving_threads(config, findings)
    try:
        devices = plan_devices(config, host, settings, findings)
    except Unreadable as fault:
        raise fault.replace(source=read.source) from None
    # TensorFlow reads the other GPU options only if it comes to build a device.
    if devices or (devices is not None and (not host.gpus or findings.refused_with_a_gpu)):
        fields.check_gpu_options(config, may_be_session_file, host, settings, findings)
    if devices is not None:
        _report_host(config, host, findings)
    devices = _partition([] if host.gpus == () else devices, host, sms, findings)
    fields.report_not_acted_on(config, host, findings)

    refused = findings.refused_anywhere or (findings.refused_with_a_gpu and host.gpus != ())
    return Plan(
        tensorflow_accepts=None
        if host.gpus is None and not findings.refused_anywhere
        else not refused,
        devices=() if refused else tuple(devices),
        findings=findings.by_severity(),
        gpus=host.gpus,
        settings=settings.all(),
        unified_memory=uses_unified_memory(config),
        cpu_count=cpu_count,
        allow_soft_placement=config.allow_soft_placement,
        log_device_placement=config.log_device_placement,
        copy_stream_count=fields.copy_stream_count(config),
    )


def host_of(read: ReadConfig, host: Host, findings: Findings) -> Host:
    """`host` with the GPUs and the variables that the config's file gives the process."""
    host = containers.granted(read.gpu_request, host, findings)
    if not read.env:
        return host
    is_masked = host.masked and not other_masks(read, host.env)
    return dataclasses.replace(host, env={**host.env, **read.env}, masked=is_masked)


def other_masks(read: ReadConfig, env: Mapping[str, str]) -> list[str]:
    """The variables by which the config's file shows its process other GPUs than `env` does."""
    masks = (name for name in (CUDA_MASK, CONTAINER_MASK) if name in read.env)
    return [name for name in masks if read.env[name] != env.get(name, "all")]


def on_host(read: ReadConfig, host: Host) -> ReadConfig:
    """What `read` comes to on `host`, since tf.config's calls depend on how many GPUs it shows."""
    gpus = apply_masks(host, Findings()).gpus if read.on_host else None
    return read if gpus is None else read.for_gpu_count(len(gpus))


def reading_findings(read: ReadConfig) -> list[Finding]:
    found = [Finding(n.code, n.severity, n.field, str(n), n.fix, n.line) for n in read.notices]
    is_empty = not (read.config.ListFields() or read.env or read.on_host)
    if is_empty and _is_file(read) and read.form not in ("variables", "python"):
        message = "The file sets nothing, so TensorFlow's defaults apply."
        fix = "If that is not meant, check the step that wrote the file."
        if read.form == "serving-flags":
            message = "The server is given no session setting, so TensorFlow's defaults apply."
            fix = "To share the card, give it --per_process_gpu_memory_fraction."
        found.append(Finding("empty-config", "note", "", message, fix))
    return found


def _is_file(read: ReadConfig) -> bool:
    return not read.source.startswith("<") or read.source == "<stdin>"


def _partition(
    devices: list[PlannedDevice] | None, host: Host, sms: object, findings: Findings
) -> list[PlannedDevice]:
    requests = partitions.read_requests(sms)
    if devices == [] and (host.gpus is None or findings.refused_with_a_gpu):
        return []  # which devices exist is unknown
    devices = partitions.assign(requests, devices or [], findings)
    partitions.check(devices, host, findings)
    return devices


def _report_host(config: ConfigProto | None, host: Host, findings: Findings) -> None:
    """Say what follows from a host with unknown GPUs, or with none."""
    if host.gpus is None:
        message = (
            "No GPUs were described, so these checks were left out: which GPUs exist and are "
            "large enough, limits that depend on the card, whether the limits fit, the range of "
            "priorities, SM partitions, and TensorFlow's verdict."
        )
        fix = 'Describe the host, as with --gpu h100-80gb or gpus="h100-80gb".'
        findings.add("checks-skipped", "", message, fix)
    elif not host.gpus:
        message = "The host has no visible GPU, so TensorFlow ignores every GPU option unchecked."
        fix = "Check the driver and CUDA_VISIBLE_DEVICES, or describe the right host."
        if config is not None and config.gpu_options.experimental.virtual_devices:
            findings.add("gpu-missing", ENTRIES, message, fix)
        elif config is not None and config.gpu_options.ListFields():
            findings.add("no-gpu", "gpu_options", message, fix)
        else:
            findings.add("cpu-only", "", "The host has no visible GPU.", fix)
