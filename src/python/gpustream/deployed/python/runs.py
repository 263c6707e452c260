"""One way through a file, on a host with so many GPUs, and the configs that it comes to."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from gpustream._util.unreadable import Unreadable
from gpustream._util.wording import excerpt
from gpustream.config.field_lines import FieldLines
from gpustream.config.notices import Fails, Notice, ReadConfig
from gpustream.config.schema import ConfigProto
from gpustream.deployed.python.messages import CONFIG, OPTIONS, Message
from gpustream.deployed.python.process import Process
from gpustream.deployed.python.statements import Statements
from gpustream.deployed.python.survey import Definition, Survey
from gpustream.deployed.python.values import Call, Function, Raised, Unknown
from gpustream.deployed.variables import known_variables

_UNUSED = "No session gets this config as it ends up, so TensorFlow runs without it."


class Run(Statements):
    """Follows the module as a program, or imports it and calls the function `entry`."""

    def __init__(
        self, survey: Survey, entry: Definition | None, choices: Mapping[str, bool], gpus: int
    ) -> None:
        super().__init__(Process(gpus, survey.is_eager), survey, {} if entry else choices)
        self.entry = entry
        #: Where the code raises or exits by its own choice, and why it cannot be followed.
        self.stop: Raised | None = None
        self.refusal: Unreadable | None = None
        try:
            try:
                if entry:
                    self._call_from_outside(entry, choices)
                else:
                    self.run(survey.tree.body)
            except Raised as raised:
                if raised.cause:
                    raise
                self.stop = raised
            if lines := self.process.tf_config.lines:
                self.process.use_devices("tf.config", min(lines.values()))
        except Raised as raised:
            self.stop = raised
            self.process.fail(raised, "fails")
        except Unreadable as fault:
            self.refusal = fault
        except RecursionError:
            self.refusal = Unreadable("too-deep", "this code is nested too deeply to follow")

    def _call_from_outside(self, node: Definition, choices: Mapping[str, bool]) -> None:
        """It gets a process with no devices and no settings. Only a target has known arguments."""
        self.scope["__name__"] = "__main__" if node.name in self.survey.targets else "imported"
        with suppress(Raised):
            self.run(self.survey.tree.body)
        methods = {f.node: f for f in self.attributes.values() if isinstance(f, Function)}
        function = methods.get(node, Function(node, self.scope))
        if function.owner and node.name != "__init__":
            with suppress(Raised):
                instance = self.instance(function.owner, Call([], {}, 0))
                function = replace(function, owner=instance.path)
        for table in (self.scope, self.attributes):  # other functions may have changed these
            for path, value in table.items():
                is_plain = isinstance(value, int | float | str | None)
                if is_plain and len(self.survey.stores.get(path.split(".")[-1], ())) > 1:
                    table[path] = Unknown(path)
        old, new = self.process, Process(self.process.gpu_count, self.survey.is_eager)
        new.env, new.counts_gpus, new.is_eager = old.env, old.counts_gpus, old.is_eager
        self.choices, self.given_choices, self.drafts, self.session_arguments = {}, choices, [], {}
        targets = {repr(each.given): each for each in self.targets if each.node is node}
        for number, target in enumerate(targets.values(), 1):  # each is one of the ways
            function, self.choices = target, {f"it is process {number}": True}
            if choices.get(f"it is process {number}", True):
                break
        self.process = new
        new.hand_on(self.run_function(function, function.given or Call([], {}, 0)))

    def configs(self, received: set[tuple[int, str]], as_written: bool) -> list[ReadConfig]:
        """A config that no run has `received` is given `as_written`, or as what runs instead."""
        found, notices = self._used(), [*self.process.notices]
        used = [each.config.gpu_options for each in found]
        # A module or a class may only build a config, for another file to use.
        is_whole = not self.entry.col_offset if self.entry else "__name__" in self.survey.reads
        runs_on = is_whole or self.process.openings or self.process.suspect
        # An arm that the defaults skip may pass it on.
        is_certain = not (self.defaults and self.survey.passes_a_config)
        for draft in self.drafts:
            # One that is changed after its session has opened is as good as unused.
            is_open = any(draft is each for each in self.process.opened)
            is_unused = (draft.line, draft.kind) not in received
            if is_open or (is_unused and draft.kind in (CONFIG, OPTIONS)):
                options = (read := draft.read()).config.gpu_options
                is_limit = options not in used and (options.ListFields() or read.refusal)
                has_other = not is_open and any(each.ListFields() for each in used)
                is_lost = is_limit and runs_on and not has_other
                code = "limit-lost" if is_lost and is_certain else "flag-ignored"
                notice = Notice(code, _UNUSED, "Pass it as config=.", line=read.line)
                if is_lost and not as_written:
                    read = replace(self._plain(), line=read.line)
                if not used:
                    found.append(replace(read, notices=(*read.notices, notice)))
                elif is_limit:
                    notices.append(notice)
        if not found and any(notice.severity == "error" for notice in notices):
            found.append(self._plain())
        return [self._completed(read, notices) for read in found]

    def _used(self) -> list[ReadConfig]:
        """Each different config that a session or other code gets."""
        openings, reads = tuple(self.process.openings), []
        for read, at in self.process.configs:
            reads.append(replace(read, earlier=openings[:at], later=openings[at + 1 :]))
        for message, at in sorted(self.process.handed_on.values(), key=lambda each: each[0].kind):
            if message.kind == CONFIG or not reads:  # GPUOptions are usually part of a config
                reads.append(replace(message.read(), earlier=openings[:at]))
        for value, line in self.session_arguments.values():  # RLlib gives them to ConfigProto
            read = Message(CONFIG, line).call("", Call([value], {}, line)).read()
            reads += [] if value is None else [replace(read, place="tf_session_args")]
        keys = [(read.config, not read.refusal) for read in reads]
        return [read for at, read in enumerate(reads) if keys.index(keys[at]) == at]

    def without_settings(self) -> ReadConfig:
        """What the process gets where this run gives TensorFlow no config."""
        return self._completed(self._plain(), self.process.notices)

    def _plain(self) -> ReadConfig:
        process = self.process
        lines = [*(n.line for n in process.notices), *(line for _, line in process.env.values()), 1]
        options = process.openings[0].config.gpu_options if process.openings else None
        return ReadConfig(ConfigProto(gpu_options=options), "python", line=lines[0])

    def _completed(self, read: ReadConfig, notices: list[Notice]) -> ReadConfig:
        """`read` with the variables of its process, and what there is to say of the whole run."""
        env = {n: v if isinstance(v, str) else None for n, (v, _) in self.process.env.items()}
        known, unknown = known_variables(env)
        notices = list(dict.fromkeys((*read.notices, *notices, *unknown)))
        if self.defaults:
            values = (f"{name}={excerpt(repr(value))}" for name, value in self.defaults.items())
            message = f"This is for the declared default of {excerpt(', '.join(values), 400)}."
            notices.append(Notice("value-unknown", message, "Check other values if you use them."))
        places = [*read.lines.places(), *((name, at) for name, (_, at) in self.process.env.items())]
        for failure in [each for each in notices if each.code == "code-fails"][:1]:
            read = replace(read, refusal=Fails("code-fails", failure.message, failure.line))
        return replace(read, env=known, notices=tuple(notices), lines=FieldLines.of(places))
