"""One process: what TensorFlow's functions do to it, in the order in which the code calls them."""

from __future__ import annotations

import re
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from typing import Any

from gpustream._util.wording import excerpt
from gpustream.config.notices import Notice, ReadConfig
from gpustream.deployed.python import effects
from gpustream.deployed.python.messages import CONFIG, OPTIONS, Message
from gpustream.deployed.python.tf_config import LOGICAL, SETTERS, TfConfig, of_type
from gpustream.deployed.python.values import Call, Raised, Unknown, within

_OPENS_SESSION = re.compile(r"(Interactive|train\.MonitoredTraining)?Session")
_RUNS_ESTIMATOR = re.compile(r"estimator\.(.*\.)?(train|evaluate|predict)\w*")
_SHAPES = "Input|input_(shape|dim)"
_MASK, _GROWTH = "CUDA_VISIBLE_DEVICES", "TF_FORCE_GPU_ALLOW_GROWTH"


class Process:
    def __init__(self, gpu_count: int, is_eager: bool) -> None:
        self.gpu_count, self.is_eager, self.counts_gpus = gpu_count, is_eager, False
        self._is_version_2 = is_eager  # as it is at the start
        self.tf_config, self.notices = TfConfig(gpu_count), list[Notice]()
        #: The variables that take effect, each with its line.
        self.env: dict[str, tuple[Any, int]] = {}
        self.cuda_line = 0  # where CUDA starts
        self._has_shape = False  # whether a Keras model has been told the shape of its input
        #: Each time that TensorFlow makes devices. Its `place` names the call that does it.
        self.openings: list[ReadConfig] = []
        #: The opening of eager execution, and the first call that may have been that.
        self.context: ReadConfig | None = None
        self.suspect: ReadConfig | None = None
        #: The code's own configs among the openings, each with its index there.
        self.configs: list[tuple[ReadConfig, int]] = []
        self.opened: list[Message] = []
        self._estimators: list[Message] = []  # the configs of those that have not run yet
        #: The configs that code elsewhere has got, each with the number of openings before that.
        self.handed_on: dict[int, tuple[Message, int]] = {}
        #: The configs that a function of another file has got, which may have changed them.
        self.lent: dict[int, tuple[Message, Unknown]] = {}
        #: The messages that anything has got, by line and kind, which are the same in each run.
        self.received: set[tuple[int, str]] = set()

    def call(self, path: str, call: Call, is_sure: bool) -> Any:
        """What a library's function gives. Unless it `is_sure`, the call may not be made."""
        name, last, line = effects.in_tensorflow(path), path.rpartition(".")[2], call.line
        if last in SETTERS and (name or "config." in path):
            return self._configure(last, call if is_sure else Call([], {}, line, Unknown()))
        if last in ("LogicalDeviceConfiguration", "VirtualDeviceConfiguration"):
            return tuple(call.named(*LOGICAL))
        if last in ("list_physical_devices", "get_visible_devices"):
            self.counts_gpus, self.cuda_line = True, self.cuda_line or line
            if call.values[1:]:
                raise Raised("TypeError", line, f"{last} takes only the type of device")
            [kind], state = call.named("device_type"), self.tf_config
            devices = state.physical if last.startswith("list") else state.visible
            return kind if isinstance(kind, Unknown) else of_type(devices, kind)
        if last in effects.PROBES and name:
            return self._probe(last, call)
        if name in ("test.is_built_with_cuda", "test.is_built_with_gpu_support"):
            return True
        if _OPENS_SESSION.fullmatch(name or path):
            if self._is_version_2 and last.startswith("Monitored"):  # as it builds its Saver
                self._suspect(last, line)
            self._open_session(last, call.named("target", "graph", "config")[2], line)
        elif found := re.fullmatch(r"(en|dis)able_(eager_execution|v2_behavior)", name):
            if not self.is_eager:
                self.hand_on(call)
            elif call.named("config")[0]:  # TensorFlow passes over the call, and its config
                self._suspect(last, line)
            self.is_eager = found[1] == "en"
        else:
            self.hand_on(call)
            self._estimators += self.receive(call.keywords.get("session_config"))
            while self._estimators and _RUNS_ESTIMATOR.fullmatch(name):  # its session opens here
                config = self._estimators.pop()
                self.handed_on[id(config)] = (config, len(self.openings))
            self._has_shape |= bool(re.search(_SHAPES, " ".join([last, *call.keywords])))
            given = " ".join(each.path for each in within(call) if isinstance(each, Unknown))
            builds = self._has_shape and bool(re.search(r"\.(Dense|Conv|Embedding)", given))
            effect = name and effects.makes_devices(name, self.is_eager, builds)
            if effect == "no" and self._is_version_2:
                effect = effects.traces_a_function(name)
            if effect == "yes" and is_sure:
                self.use_devices(last, line)
            elif effect in ("yes", "maybe"):
                self._suspect(last, line)
        return Unknown(f"{path}()"[:200])

    def receive(self, value: Any) -> list[Message]:
        found = [each for each in within(value) if isinstance(each, Message)]
        self.received.update((each.line, each.kind) for each in found)
        return found

    def hand_on(self, value: Any) -> None:
        for config in (each for each in self.receive(value) if each.kind in (CONFIG, OPTIONS)):
            self.handed_on.setdefault(id(config), (config, len(self.openings)))

    def _configure(self, name: str, call: Call) -> None:
        first, second, *older = *call.named(*SETTERS[name][1:]), None
        changed = deepcopy(self.tf_config)
        changed.apply(name, first, older[0] if second is None and older else second, call.line)
        if self.context and changed.fixed() != self.tf_config.fixed():
            made = f"{self.context.place} at line {self.context.line} has made the devices"
            raise Raised("RuntimeError", call.line, f"{name} comes after {made}")
        self.tf_config = changed

    def _probe(self, name: str, call: Call) -> Any:
        if self.suspect and self.tf_config.lines and not self.openings:
            self._doubt(f"If it does not, {name}() makes them without the settings.", call.line)
            self.use_devices(self.suspect.place, self.suspect.line or 0)
        *_, config = None, *call.named(*effects.PROBES[name])
        self._open_session(name, config or Message(CONFIG, 0), call.line)
        self.counts_gpus |= "gpu" in name
        answers = {"gpu_device_name": "/device:GPU:0" if self.gpu_count else ""}
        return {**answers, "is_gpu_available": self.gpu_count > 0}.get(name, Unknown(f"{name}()"))

    def _open_session(self, name: str, config: Any, line: int) -> None:
        if config is None and name == "InteractiveSession":
            config = Message(CONFIG, 0)
            config["gpu_options"] = {"allow_growth": True}
        if isinstance(config, Message) and config.kind != CONFIG:
            raise Raised("TypeError", line, "a session's config must be a ConfigProto")
        for lent, borrower in self.lent.values():
            if lent is config or isinstance(config, Unknown):
                lent.layers.append(borrower)
        self.receive(config)
        if config is None or isinstance(config, Message):
            self._open(config or self.tf_config.config(), name, line)
        else:
            self._suspect(name, line)

    def use_devices(self, name: str, line: int) -> None:
        """Eager execution makes its devices, once, with what `tf.config` says by then."""
        self.context = self.context or self._open(self.tf_config.config(), name, line)

    def _open(self, config: Message, name: str, line: int) -> ReadConfig:
        read = config.read()
        if config.line:
            self.opened.append(config)
            self.configs.append((read, len(self.openings)))
            if self.suspect and not self.openings and _fixed(read) != _fixed(self.suspect):
                self._doubt("If it does, the later settings do not apply.", self.suspect.line)
        if read.config.device_count.get("GPU") != 0:
            self.cuda_line = self.cuda_line or line
        self.openings.append(opening := _at(deepcopy(read), name, line))
        opening.config.use_per_session_threads |= "Session" not in name  # only those share a pool
        return opening

    def _suspect(self, name: str, line: int) -> None:
        if not (self.suspect or self.openings):
            with suppress(Raised):
                self.suspect = _at(self.tf_config.config().read(), name, line)

    def _doubt(self, effect: str, line: int | None) -> None:
        assert self.suspect
        message = f"{self.suspect.place} at line {self.suspect.line} may make the devices. {effect}"
        fix = "Make the settings first, and list GPUs with tf.config.list_physical_devices."
        self.notices.append(Notice("setting-unchecked", message, fix, line=line))

    def set_variable(self, name: str, value: Any, line: int) -> None:
        if not isinstance(value, str | Unknown):
            raise Raised("TypeError", line, "a variable's value must be a string")
        first = self.openings[0] if self.openings else None
        read_at = first and first.line if name in (_GROWTH, "TF_GPU_ALLOCATOR") else 0
        is_so = first and first.config.gpu_options.allow_growth and value == "true"
        if name == _MASK and (read_at := self.cuda_line):
            self.counts_gpus, is_so = True, value == ",".join(map(str, range(self.gpu_count)))
        if not read_at:
            self.env[name] = (value, line)
            if self.suspect and name in (_MASK, _GROWTH):
                self._doubt(f"If it does, {name} is set too late.", line)
        elif not is_so:
            code = "limit-lost" if isinstance(value, str) else "flag-ignored"
            message = f"This has no effect, since the variable was read at line {read_at}."
            self.notices.append(Notice(code, message, "Set it before that line.", name, line))

    def fail(self, raised: Raised, how: str) -> None:
        message, fix = f"The code {how}: {raised.cause}.", "Mend that line, or check another host."
        self.notices.append(Notice("code-fails", message, fix, line=raised.line))


def _at(read: ReadConfig, name: str, line: int) -> ReadConfig:
    return replace(read, place=f"{excerpt(name.partition('(')[0])}()", line=line)


def _fixed(read: ReadConfig) -> object:
    config = read.config
    threads = config.intra_op_parallelism_threads, config.inter_op_parallelism_threads
    return config.gpu_options, dict(config.device_count), threads, read.refusal is None
