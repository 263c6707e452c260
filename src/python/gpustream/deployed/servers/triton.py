"""The session config that Triton's TensorFlow backend makes of its flags and of a config.pbtxt."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from gpustream._proto.text_scanner import Entry, Scanner
from gpustream._util.unreadable import Unreadable, line_at
from gpustream._util.wording import counted, excerpt, nearest
from gpustream.config.notices import Fails, Found, NoConfig, Notice, ReadConfig
from gpustream.deployed.servers import images
from gpustream.deployed.servers.launch import Launch, Settings, Word

_FRACTION, _SOFT = "gpu-memory-fraction", "allow-soft-placement"
_POOL = "--cuda-memory-pool-byte-size"
_PARAMETERS = {
    "TF_NUM_INTRA_THREADS": "intra_op_parallelism_threads",
    "TF_NUM_INTER_THREADS": "inter_op_parallelism_threads",
    "TF_USE_PER_SESSION_THREADS": "use_per_session_threads",
}
_TRUTH = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}
_FLAG = re.compile(rf"--(backend-config|tf-(?:{_FRACTION}|{_SOFT}))(?:=(.*))?", re.DOTALL)
_SHOWS_TENSORFLOW = re.compile(
    rf"(?i)tensorflow|(?<![a-z])tf2?(?![a-z])|saved_?model|graphdef|[= ]({_FRACTION}|{_SOFT})="
)
_KINDS = {"0": "KIND_AUTO", "1": "KIND_GPU", "2": "KIND_CPU", "3": "KIND_MODEL"}
_JIT_OFF, _ON = -1, 1


def read_flags(launch: Launch) -> ReadConfig:
    settings = Settings(launch)
    words = launch.words
    written = " ".join([launch.image, *(word.text for word in words), *launch.env])
    if images.lacks_tensorflow(launch.image) or not _SHOWS_TENSORFLOW.search(written):
        cause = "nothing shows that this Triton runs TensorFlow; check its models' config.pbtxt"
        raise NoConfig("no-tensorflow", f"no config was found: {cause}", launch.line)
    settings.check_open_arguments(
        word
        for before, word in zip([Word("", 0), *words], words, strict=False)
        if not re.fullmatch(r"--[\w-]+", before.text)  # that makes it a flag's value
    )
    given = dict(_backend_settings(settings))
    fraction = settings.fraction(given[_FRACTION], _FRACTION) if _FRACTION in given else 0
    is_soft = _boolean(settings, given[_SOFT], _SOFT) if _SOFT in given else True
    settings.set("gpu_options.per_process_gpu_memory_fraction", fraction, given.get(_FRACTION))
    settings.set("gpu_options.allow_growth", fraction == 0, given.get(_FRACTION))
    settings.set("allow_soft_placement", is_soft, given.get(_SOFT))
    for word in (word for word in words if word.text.startswith(_POOL)):
        message = "Triton's own pool is on the card too, and is not counted in the plan."
        settings.note(Notice("value-unknown", message, "Leave room for it.", _POOL), word)
    return settings.result("triton-flags")


def _backend_settings(settings: Settings) -> Iterator[tuple[str, Word]]:
    words = settings.launch.words
    for word, following in zip(words, [*words[1:], Word("", 0)], strict=False):
        if not (flag := _FLAG.fullmatch(word.marked)):
            if " --backend-config" in word.text or word.text.startswith("--backend-config "):
                raise settings.refusal(word, "Triton", "each flag as an argument of its own")
            continue
        value = following if flag[2] is None else Word(flag[2], word.line)
        if flag[1] != "backend-config":  # as releases before 20.09 spelt them
            yield flag[1].removeprefix("tf-"), value
            continue
        target, equals, written = value.marked.partition("=")
        backend, _, name = settings.text(Word(target, value.line), "--backend-config").rpartition(
            ","
        )
        if not equals:
            raise settings.refusal(value, "--backend-config", "BACKEND,SETTING=VALUE")
        is_ours = backend in ("tensorflow", "")  # a setting with no backend is for all
        if is_ours and name in (_FRACTION, _SOFT):
            yield name, Word(written, value.line)
        elif (is_ours or re.match("(?i)tf|tensorflow", backend)) and (
            meant := nearest(name, (_FRACTION, _SOFT), 0.8)
        ):
            message = "Triton's TensorFlow backend does not read it in this spelling."
            fix = f"Write --backend-config=tensorflow,{meant}=VALUE."
            settings.ignored(value, excerpt(target), message, fix)


def _boolean(settings: Settings, word: Word, name: str) -> bool:
    if (value := _TRUTH.get(settings.text(word, name).lower())) is None:
        raise settings.refusal(word, name, "true, on, 1, false, off or 0")
    return value


def read_model_config(text: str) -> list[Found]:
    """The config for one model, on a server that has no TensorFlow flags."""
    try:
        model = _Message(text, Scanner(text).entries())
    except Unreadable:
        if re.search(r"tensorflow|TF_", text):
            raise
        return []  # YAML has such keys too
    kinds = [word.text for name in ("platform", "backend") for word in model.values(name)]
    parameters = {
        key.text: value
        for entry in model.messages("parameters")
        for key in entry.values("key")
        for value in entry.values("value", "string_value")
    }
    if not kinds and not any(name.startswith("TF_") for name in parameters):
        cause = "this is Triton's config.pbtxt, but it names no TensorFlow platform"
        raise NoConfig("no-platform", cause)
    if other := next((kind for kind in kinds if not kind.startswith("tensorflow")), None):
        cause = f"this is Triton's config.pbtxt for {excerpt(other)}, not for TensorFlow"
        raise NoConfig("other-platform", cause)

    settings = Settings(Launch([], 1))
    settings.set("gpu_options.allow_growth", True, None)
    settings.set("allow_soft_placement", True, None)
    for name, word in parameters.items():
        if name == "TF_USE_PER_SESSION_THREADS":
            settings.set(_PARAMETERS[name], _boolean(settings, word, name), word)
        elif name in _PARAMETERS:
            if (threads := settings.integer(word, name)) < 0:
                raise settings.refusal(word, name, "a number that is not negative")
            settings.set(_PARAMETERS[name], threads, word)
        elif meant := nearest(name, _PARAMETERS, 0.85):
            message = "Triton's TensorFlow backend has no such parameter."
            settings.ignored(word, excerpt(name), message, f"Write {meant}.")
    _read_optimization(model, settings)
    messages = enumerate(model.messages("instance_group"))
    groups = [
        _InstanceGroup(f"instance_group[{at}]", message, settings) for at, message in messages
    ]
    read = replace(settings.result("triton"), left_out=("the model's other settings",))

    def on_host(count: int) -> ReadConfig:
        return replace(read, notices=tuple(n for each in groups for n in each.on_host(count)))

    return [replace(read, on_host=on_host) if groups else read]


class _InstanceGroup:
    """Checked as `model_config_utils.cc` of Triton's core checks it."""

    def __init__(self, field: str, message: _Message, settings: Settings) -> None:
        kind = next(message.values("kind"), Word("KIND_AUTO", 0))
        lists = list(message.values("gpus"))
        self.kind = _KINDS.get(kind.text, kind.text)
        written = re.sub(r"#.*", "", "\n".join(word.text for word in lists))
        self.gpus = [int(number) for number in re.findall(r"-?\d{1,9}", written)]
        self.field = field
        line = lists[0].line if lists else kind.line or 1
        settings.places.append((self.field, line))
        if self.kind not in _KINDS.values():
            raise settings.refusal(kind, "kind", "KIND_GPU, KIND_CPU, KIND_MODEL or KIND_AUTO")
        if self.gpus and self.kind in ("KIND_CPU", "KIND_MODEL"):
            cause = f"Triton does not load a model with gpus under {self.kind}"
            raise Fails("gpus-under-cpu-kind", cause, line)

    def on_host(self, count: int) -> Iterator[Notice]:
        missing = next((f"GPU {gpu}" for gpu in self.gpus if not 0 <= gpu < count), None)
        lack = f"The server sees {counted(count, 'GPU')}, and this needs {missing or 'one'}"
        fix = "A container numbers its own GPUs from 0. Name those, or describe the right host."
        # KIND_AUTO turns into KIND_CPU if a GPU is missing, and then its list is an error.
        if missing or (self.kind == "KIND_GPU" and not count):
            message = f"{lack}, so Triton does not load the model."
            yield Notice("code-fails", message, fix, self.field)


def _read_optimization(model: _Message, settings: Settings) -> None:
    for word in model.values("optimization", "graph", "level"):
        level = settings.integer(word, "optimization.graph.level")
        jit = _JIT_OFF if level == -1 else min(max(level, 0), 2)
        settings.set("graph_options.optimizer_options.global_jit_level", jit, word)
    for word in model.values(
        "optimization", "execution_accelerators", "gpu_execution_accelerator", "name"
    ):
        if word.text == "auto_mixed_precision":
            for name in ("meta_optimizer_iterations", "auto_mixed_precision"):
                settings.set(f"graph_options.rewrite_options.{name}", _ON, word)


class _Message:
    """Text format without a schema, since Triton's changes with each release."""

    def __init__(self, text: str, entries: list[Entry]) -> None:
        self._text, self._entries = text, entries

    def messages(self, name: str) -> Iterator[_Message]:
        for entry in self._entries:
            if entry.name == name:
                yield from (_Message(self._text, message) for message in entry.bodies)

    def values(self, name: str, *inner: str) -> Iterator[Word]:
        if inner:
            for message in self.messages(name):
                yield from message.values(*inner)
            return
        for entry in self._entries:
            if entry.name == name:
                written = self._text[entry.value_start : entry.end].strip("\"'")
                yield Word(written, line_at(self._text, entry.value_start))
