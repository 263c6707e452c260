"""What TensorFlow makes of several configs in one process, where the first fixes most things."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from gpustream._util.sizes import format_size
from gpustream._util.wording import quote
from gpustream.planning.findings import Finding, Findings, by_severity
from gpustream.planning.limits import FRACTION
from gpustream.planning.model import Host, Plan, PlannedDevice
from gpustream.planning.planner import host_of, on_host, plan_config, with_lines
from gpustream.planning.selection import ENTRIES
from gpustream.planning.settings import EXPERIMENTAL
from gpustream.planning.variables import parse_integer

if TYPE_CHECKING:
    from gpustream.config.notices import ReadConfig

_Fixed: TypeAlias = dict[object, tuple[Any, str]]  # for each thing, its value and whose that is

_INTRA = "intra_op_parallelism_threads"
_INTER = "inter_op_parallelism_threads"
_GROWTH = "gpu_options.allow_growth"
_LIMIT_FIELDS = (
    f"{EXPERIMENTAL}.gpu_system_memory_size_in_mb",
    FRACTION,
    f"{EXPERIMENTAL}.num_virtual_devices_per_gpu",
)
_SIZE_FIELDS = (ENTRIES, *_LIMIT_FIELDS)
_SAME_OR_APART = "Give every config in the process the same value, or use separate processes."


@dataclass(frozen=True)
class Threads:
    """The pools that a session really computes on. None is one thread a schedulable CPU.

    Ops run on the first of `inter_op_pools`, or in the calling thread if there is none.
    """

    intra_op: int | None
    inter_op_pools: tuple[int | None, ...]
    inter_op_owner: Literal["process", "session", "caller"]

    @property
    def single_threaded(self) -> bool:
        return self.intra_op == 1 and self.inter_op_pools[:1] in ((), (1,))


@dataclass(frozen=True)
class Session:
    """One config's place in a process. It has no `threads` if TensorFlow would refuse it."""

    plan: Plan
    threads: Threads | None
    conflicts: tuple[Finding, ...]


def open_in_turn(reads: Sequence[ReadConfig], host: Host) -> list[Session]:
    """What each config gets when one process opens a session for each, in order."""
    if host.gpus is None:
        # Enough GPUs for all that the configs name, so that their devices can be compared.
        named = [device.gpu for read in reads for device in plan_config(read, host).devices]
        host = replace(host, assumed_gpu_count=min(max(named, default=0) + 1, 16))
    fixed: _Fixed = {}
    sessions = []
    for read in reads:
        read = on_host(read, host_of(read, host, Findings()))
        for other in read.earlier:
            _Opening(_named(other, read), host, fixed).session()
        sessions.append(_Opening(read, host, fixed).session())
    return sessions


def plan_in_process(read: ReadConfig, host: Host, sms: Mapping[str, int] | None = None) -> Plan:
    """The plan for `read`, with the devices that it really gets after its program's other calls."""
    plan = plan_config(read, host, sms)
    read = on_host(read, host_of(read, host, Findings()))
    devices, findings = plan.devices, list(plan.findings)
    if read.earlier or read.later:
        own = replace(read, source=f"the config at line {read.line}")
        session, *later = open_in_turn([own, *(_named(each, read) for each in read.later)], host)
        rejected = (f for each in later for f in each.conflicts if f.code == "setting-rejected")
        findings += (*session.conflicts, *rejected)
        built = (plan_config(_named(each, read), host).devices for each in read.earlier[::-1])
        first = {device.name: device for each in built for device in each}
        devices = tuple(first.get(device.name, device) for device in devices)
    notices = [notice for each in (*read.earlier, read) for notice in each.notices]
    unknown = [notice.field for notice in notices if notice.code == "setting-unchecked"]
    if any(f.startswith(_SIZE_FIELDS) or f in ("ConfigProto", "gpu_options") for f in unknown):
        devices = tuple(replace(device, memory_limit_bytes=None) for device in devices)
    if (devices, tuple(findings)) == (plan.devices, plan.findings):
        return plan
    if any(each.code == "setting-rejected" for each in findings):
        return replace(plan, tensorflow_accepts=False, devices=(), findings=by_severity(findings))
    return replace(plan, devices=devices, findings=by_severity(findings))


def _named(other: ReadConfig, read: ReadConfig) -> ReadConfig:
    """Another call of `read`'s program, which has the same variables and GPUs."""
    source = f"{other.place} at line {other.line}"
    return replace(other, source=source, env=read.env, gpu_request=read.gpu_request)


class _Opening:
    """One session being opened. It adds to `fixed` what it is the first to decide."""

    def __init__(self, read: ReadConfig, host: Host, fixed: _Fixed) -> None:
        self._host, self._fixed = host_of(read, host, Findings()), fixed
        self._read, self._findings = read, Findings()

    def session(self) -> Session:
        plan = plan_config(self._read, self._host)
        if plan.tensorflow_accepts is False:
            return Session(plan, None, ())
        threads = None
        if not self._rejects(plan):
            threads = self._threads(plan)
            for device in plan.devices:
                self._build(device, plan)
        return Session(plan, threads, with_lines(self._findings.by_severity(), self._read))

    def _rejects(self, plan: Plan) -> bool:
        config = self._read.config
        field = (
            ENTRIES
            if config.gpu_options.experimental.virtual_devices
            else "gpu_options.visible_device_list"
        )
        for device in plan.devices:
            gpu, owner = self._fixed.get((device.name, "gpu"), (device.gpu, ""))
            if gpu != device.gpu:
                message = (
                    f"TensorFlow rejects the session: {device.name} would be on GPU {device.gpu}, "
                    f"and {owner} has put it on GPU {gpu}."
                )
                self._findings.refuse("setting-rejected", field, message, _SAME_OR_APART)
        if config.experimental.HasField("session_metadata"):
            metadata = config.experimental.session_metadata
            key = ("session", metadata.name, metadata.version)
            if key in self._fixed:
                message = (
                    f"TensorFlow rejects the session while that of {self._fixed[key][1]}, with the "
                    "same name and version, is open."
                )
                field, fix = "experimental.session_metadata", "Change the name or the version."
                self._findings.refuse("setting-rejected", field, message, fix)
            elif not self._findings.refused_with_a_gpu:
                self._fixed[key] = (None, self._read.source)
        return self._findings.refused_with_a_gpu

    def _first(self, key: object, wanted: Any, what: str, field: str, is_set: bool) -> Any:
        """The value that the first config gave to `key`, with a finding if this one differs."""
        value, owner = self._fixed.setdefault(key, (wanted, self._read.source))
        if value != wanted:
            message = (
                f"{what} stays at {_show(value)}, as {owner} left it, and not {_show(wanted)}."
            )
            if is_set:
                message = f"TensorFlow ignores it. {message}"
            code = "setting-ignored" if is_set else "setting-inherited"
            if is_set and self._read.earlier and field.startswith((_GROWTH, *_SIZE_FIELDS)):
                fix = "Give the config to the first call that makes devices, or drop that call."
                self._findings.add("limit-lost", field, message, fix)
            else:
                self._findings.add(code, field, message, _SAME_OR_APART)
        return value

    def _is_set(self, field: str) -> bool:
        return bool(attrgetter(field)(self._read.config))

    def _threads(self, plan: Plan) -> Threads:
        config = self._read.config
        intra: Any = plan.setting("intra_op_threads").value
        if not plan.setting("intra_op_pool_per_device").value:
            intra = self._first(_INTRA, intra, "The intra-op pool", _INTRA, self._is_set(_INTRA))
        inter: Any = plan.setting("inter_op_threads").value
        in_caller = inter is not None and inter < 0
        if config.session_inter_op_thread_pool or config.use_per_session_threads:
            return Threads(intra, self._own_pools(inter), "session")
        if in_caller:
            self._fixed.setdefault(
                _INTER, (1, self._read.source)
            )  # TensorFlow still makes the pool
            return Threads(intra, (), "caller")
        inter = self._first(_INTER, inter, "The inter-op pool", _INTER, self._is_set(_INTER))
        return Threads(intra, (inter,), "process")

    def _own_pools(self, default: int | None) -> tuple[int | None, ...]:
        if default is not None and default < 0:  # a session's own pool is never the caller
            from_variable = parse_integer(self._host.env.get("TF_NUM_INTEROP_THREADS", "")) or 0
            default = from_variable if from_variable > 0 else self._host.cpus
        sizes = []
        for index, pool in enumerate(self._read.config.session_inter_op_thread_pool):
            size = pool.num_threads or default
            if pool.global_name:
                field = f"session_inter_op_thread_pool[{index}].num_threads"
                what = f"The pool {quote(pool.global_name)}"
                size = self._first(
                    ("pool", pool.global_name), size, what, field, pool.num_threads > 0
                )
            sizes.append(size)
        return tuple(sizes or [default])

    def _build(self, device: PlannedDevice, plan: Plan) -> None:
        self._fixed.setdefault((device.name, "gpu"), (device.gpu, self._read.source))
        entries = self._read.config.gpu_options.experimental.virtual_devices
        limit_field = next(filter(self._is_set, _SIZE_FIELDS), FRACTION)
        priority_field = f"{ENTRIES}[0].priority" if entries and entries[0].priority else None
        properties = {
            "memory limit": (_describe_limit(device, plan), limit_field),
            "priority": (device.tensorflow_priority, priority_field or ENTRIES),
            "growth": (device.grow, _GROWTH),
            "allocator": (
                plan.setting("tensorflow_allocator").value,
                f"{EXPERIMENTAL}.use_cuda_malloc_async",
            ),
            "number of copy streams": (
                plan.copy_stream_count,
                f"{EXPERIMENTAL}.num_dev_to_dev_copy_streams",
            ),
        }
        for name, (wanted, field) in properties.items():
            is_set = bool(priority_field) if name == "priority" else self._is_set(field)
            self._first((device.name, name), wanted, f"The {name} of {device.name}", field, is_set)


def _describe_limit(device: PlannedDevice, plan: Plan) -> str:
    if device.memory_limit_bytes is not None:
        return format_size(device.memory_limit_bytes)
    parts = sum(other.gpu == device.gpu for other in plan.devices)
    whole = "the default for the card"
    if (reserve := plan.setting("memory_reserve_mb").value) is not None:
        whole = f"the free memory less {reserve} MiB"
    elif fraction := plan.setting("memory_fraction").value:
        whole = f"{fraction} of the card"
    return whole if parts == 1 else f"1/{parts} of {whole}"


def _show(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return "one thread a CPU" if value is None else str(value)
