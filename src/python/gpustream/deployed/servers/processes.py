"""The results for the commands of one file, and which of its servers run at the same time."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterable
from dataclasses import replace

from gpustream._util.unreadable import Unreadable
from gpustream.config.notices import Found, NoConfig, Notice, ReadConfig, Together
from gpustream.deployed.parts import Part, TextReader, configs_in
from gpustream.deployed.servers import serving, triton
from gpustream.deployed.servers.commands import programs
from gpustream.deployed.servers.launch import MASKS, Branch, Launch, Settings, is_known, shown
from gpustream.deployed.variables import TENSORFLOWS

_MAX_RESULTS = 1000
_MAX_RUNNING = 256
_PROGRAM_UNSEEN = Notice(
    "value-unknown",
    "Only the variables were checked. A program that gets them may set more.",
    "Check the program too, and give it these variables with --env.",
)
_TURNS_UNKNOWN = Notice(
    "value-unknown",
    "The file does not say how often the loop starts this server, so it counts twice.",
    "Make sure that all of them fit on the card.",
)


class Processes:
    def __init__(self, reader: TextReader) -> None:
        self.found: list[Found] = []
        self._reader = reader
        self._seen: dict[object, ReadConfig] = {}
        self._running: deque[tuple[Launch, ReadConfig]] = deque(maxlen=_MAX_RUNNING)

    def start(self, launch: Launch) -> None:
        """Take the file's next command."""
        try:
            started = programs(launch)
        except Unreadable as fault:
            started = []
            self.found.append(fault)
        for kind, program in started:
            try:
                self._take(kind, program)
            except Unreadable as fault:
                self.found.append(fault)
        if len(self._seen) > _MAX_RESULTS:
            cause = f"the file starts more than the limit of {_MAX_RESULTS:,} different processes"
            raise Unreadable("too-many-processes", cause, launch.line)

    def read_parts(self, parts: Iterable[Part], launch: Launch | None = None) -> None:
        """Take the configs in files that stand inside this one, which `launch` may be given."""
        unread = (part for part in dict.fromkeys(parts) if not part.is_read)
        for each in configs_in((replace(p, text=shown(p.text)) for p in unread), self._reader):
            self.found.append(
                launch.around(each) if launch and isinstance(each, ReadConfig) else each
            )

    def results(self) -> list[Found]:
        """Each result once. Variables are left out where another result has them all."""
        faults = {str(each): each for each in self.found if isinstance(each, Unreadable)}
        found: list[Found] = [each for each in self.found if isinstance(each, ReadConfig)]
        reads = [each for each in (*found, *self._seen.values()) if isinstance(each, ReadConfig)]
        for read in self._seen.values():
            others = (each for each in reads if each is not read)
            if read.form != "variables" or not any(_covers(each, read) for each in others):
                found.append(read)
        found += (each for each in faults.values() if not isinstance(each, NoConfig))
        if faults and not found:
            raise next(iter(faults.values()))
        return found

    def _take(self, kind: str, launch: Launch) -> None:
        if kind == "python":
            code = launch.words[0]
            self.read_parts([Part(code.text, code.line, launch.place)], launch)
        elif kind == "triton":
            self._run(launch, triton.read_flags(launch))
        elif kind == "serving":
            self._run(launch, serving.read_flags(launch, self._reader))
        elif kind == "stop":
            self._end(each for each, _ in self._running if _stops(launch, each))
        elif _shows_tensorflow(launch):
            settings = Settings(replace(launch, notices=(*launch.notices, _PROGRAM_UNSEEN)))
            read = settings.result("variables")
            self._seen[read.place, read.gpu_request, frozenset(read.env.items())] = read

    def _run(self, launch: Launch, read: ReadConfig) -> None:
        if launch.job and launch.is_repeated:
            read = replace(read, notices=(*read.notices, _TURNS_UNKNOWN))
        read = self._seen.setdefault(repr(read), read)  # a loop may start the same server again
        masks = (launch.env[name].marked for name in MASKS if name in launch.env)
        if launch.is_elsewhere or not all(map(is_known, masks)):
            return
        self._end(each for each, _ in self._running if _replaces(launch, each))
        for is_certain in (False, True):
            servers = _company([*self._running, (launch, read)], is_certain)
            together = Together(servers, is_certain)
            for each in {id(each): each for each in servers}.values() if servers[1:] else ():
                each.together.append(together)
        if launch.job:
            self._running.append((launch, read))

    def _end(self, launches: Iterable[Launch]) -> None:
        ended = set(map(id, launches))
        self._running = deque((e for e in self._running if id(e[0]) not in ended), _MAX_RUNNING)


def _shows_tensorflow(launch: Launch) -> bool:
    """Any program may be given GPUs, so that counts only in TensorFlow's own images."""
    has_gpus = launch.asks_for_gpus or any(name in launch.env for name in MASKS)
    is_its_image = re.search(r"(tensorflow|nvidia)/tensorflow\b", launch.image)
    names = (*launch.env, *(notice.field for notice in launch.notices))
    return any(map(TENSORFLOWS.match, names)) or bool(has_gpus and is_its_image)


def _covers(other: ReadConfig, read: ReadConfig) -> bool:
    is_alike = read.place in ("", other.place) and read.gpu_request in (None, other.gpu_request)
    return is_alike and read.env.items() <= other.env.items()


def _stops(command: Launch, server: Launch) -> bool:
    """The file seldom shows which process `kill` gets, so it is taken to end them all."""
    verb, *targets = command.words
    if verb.text in ("exit", "return"):
        return bool(command.branch) and command.branch.items() <= server.branch.items()
    if verb.text != "docker":
        return not server.is_detached or command.is_detached
    names = [word for word in targets if not re.fullmatch(r"-.*|stop|rm|kill|container", word.text)]
    return not names or any(w.marked in server.claims or "docker_" in w.text for w in names)


def _replaces(new: Launch, old: Launch) -> bool:
    """A job runs one command at a time, and only one container can have a name or a port."""
    is_clash = new.claims is not old.claims and any(map(is_known, new.claims & old.claims))
    return new.job is old.job or is_clash


def _company(running: list[tuple[Launch, ReadConfig]], is_certain: bool) -> tuple[ReadConfig, ...]:
    """The newest server with those beside it: for certain, or if the right conditions hold."""
    taken: Branch = {}
    servers = []
    for launch, read in reversed(running):
        ways = launch.branch.items()
        if is_certain:
            is_beside = ways <= taken.items() or ways >= taken.items()
        else:
            is_beside = all(taken.get(choice, way) == way for choice, way in ways)
        if is_beside:
            taken |= launch.branch
            servers.append(read)
    return tuple(servers)
