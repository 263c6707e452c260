"""From Python source to its configs: those of each way through it, on any host."""

from __future__ import annotations

import re
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import TypeAlias

from gpustream._util.unreadable import Unreadable
from gpustream._util.wording import excerpt
from gpustream.config.notices import Found, Notice, ReadConfig
from gpustream.deployed.parts import Part, TextReader, configs_in
from gpustream.deployed.python.parsing import parse
from gpustream.deployed.python.runs import Run
from gpustream.deployed.python.survey import Definition, Survey
from gpustream.deployed.python.values import Raised

#: The function that is called, or None for the program, and which way unknown conditions go.
_Way: TypeAlias = tuple[Definition | None, tuple[tuple[str, bool], ...]]
_MOST_WAYS = 32  # through the program, and through each function


def read_python(text: str, reader: TextReader) -> list[Found]:
    """The configs in `text`. The list is empty if it is not Python or holds none."""
    if (tree := parse(text)) is None:
        return []
    file = _File(survey := Survey(tree, text))
    runs = list(file.runs.values())
    is_set = any(run.process.configs or (run.drafts and not run.stop) for run in runs)
    if not is_set and any(run.has_empty_default for run in runs):
        survey.trusts_empty_defaults = False  # a default such as None skips the settings
        file = _File(survey)
    found, runs = file.results(), list(file.runs.values())
    found += {str(f): f for run in runs for f in (run.refusal, *run.texts.refusals) if f}.values()
    if not re.search(r"SetConfig|set_config", text):  # those need bytes, and text is a mistake
        parts = {written: part for run in runs for written, part in run.texts.written.items()}
        found += configs_in(parts.values(), reader)
    for script in dict.fromkeys(run.texts.script for run in runs if run.texts.script):
        found += Part(script, 1).read(reader, "shell")
    # A program may only set variables, or have defaults that skip its settings.
    plain = max(runs, key=lambda run: len(run.process.env)).without_settings()
    names = " ".join(plain.env) + " ".join(notice.field for notice in plain.notices)
    is_tensorflow = survey.uses_tensorflow or "TF_" in names
    is_skipped = survey.sets_something and plain.notices
    if not found and is_tensorflow and (is_skipped or re.search("GPU|CUDA|THREADS", names)):
        return [replace(plain, form="variables")]
    return found


class _File:
    def __init__(self, survey: Survey) -> None:
        self._survey, self._ways, self._notices = survey, list[_Way](), list[Notice]()
        self.runs: dict[tuple[_Way, int], Run] = {}
        self._explore(None)
        has_own = any(run.process.configs for run in self.runs.values())
        # Those that nothing calls come first, so that the others get their real arguments.
        for node in sorted(survey.functions, key=lambda each: bool(survey.reads[each.name])):
            if not survey.matters(node) or any(node in run.called for run in self.runs.values()):
                continue
            if not (has_own and survey.is_spare(node)):
                self._explore(node)
            elif node in survey.setting_functions:
                message = f"Nothing in this file calls {excerpt(node.name)}(), so it is left out."
                fix = "Call it, or check it in a file of its own."
                self._notices.append(Notice("value-unknown", message, fix, line=node.lineno))
        self._received = set().union(*(run.process.received for run in self.runs.values()))

    def _run(self, way: _Way, gpu_count: int) -> Run:
        if (way, gpu_count) not in self.runs:
            self.runs[way, gpu_count] = Run(self._survey, way[0], dict(way[1]), gpu_count)
        return self.runs[way, gpu_count]

    def _hosts(self, way: _Way) -> list[Run]:
        """The run on the smallest host that suits the code, and then on others."""
        if not self._run(way, 1).process.counts_gpus:
            return [self._run(way, 1)]
        suited = (count for count in (1, 2, 3, 4, 8, 16) if _is_suited(self._run(way, count)))
        return [self._run(way, count) for count in dict.fromkeys((next(suited, 1), 1, 2, 8))]

    def _explore(self, entry: Definition | None) -> None:
        """Take each unknown condition both ways, with as few changes at once as there can be."""
        ways: list[_Way] = [(entry, ())]
        for way in islice(ways, _MOST_WAYS):
            met = {text: None for run in self._hosts(way) for text in run.choices}
            new = [(text, True) for text in met if text not in dict(way[1])]
            ways += [(entry, (*way[1], *new[:at], (c[0], False))) for at, c in enumerate(new)]
        self._ways += ways[:_MOST_WAYS]
        if {way[1][-1] for way in ways[_MOST_WAYS:]} - {c for w in self._ways for c in w[1]}:
            message = "The settings depend on too many conditions to check them all."
            self._notices.append(Notice("setting-unchecked", message, "Use fewer."))

    def _configs(self, way: _Way, run: Run, as_written: bool = True) -> list[ReadConfig]:
        if found := run.configs(self._received | run.process.received, as_written):
            return found
        if run.stop and _is_suited(self._hosts(way)[0]):  # it stops for want of GPUs
            run.process.fail(Raised("", run.stop.line, "it stops on this host"), "fails")
            return [run.without_settings()]
        others = (each.process for each in self.runs.values() if each.entry is run.entry)
        # To skip a session is to use no GPU, but to skip tf.config is to take all of it.
        skips = (p.tf_config.lines or (p.configs and run.process.openings) for p in others)
        return [run.without_settings()] if not (run.stop or run.refusal) and any(skips) else []

    def results(self) -> list[Found]:
        """Each different config once, with the conditions under which the program comes to it."""
        groups: dict[object, tuple[ReadConfig, list[_Way]]] = {}
        faults = {}
        for way in self._ways:
            try:
                by_host = [self._configs(way, run) for run in self._hosts(way)]
            except Unreadable as fault:
                faults[str(fault)], by_host = fault, []
            for index in range(max(map(len, by_host), default=0)):
                reads = [each[index] for each in by_host if index < len(each)]
                key = tuple(map(_meaning, reads))
                groups.setdefault(key, (self._for_any_host(way, index, reads), []))[1].append(way)
        others = [ways for _, ways in groups.values()]
        return [*(self._placed(*each, others) for each in groups.values()), *faults.values()]

    def _placed(self, read: ReadConfig, ways: list[_Way], others: list[list[_Way]]) -> ReadConfig:
        entry, notices = ways[0][0], [*read.notices, *self._notices]
        words = [read.place, f"{excerpt(entry.name)}()" if entry else ""]
        if any(other[0][0] is entry and other != ways for other in others):
            choices = [self._hosts(way)[0].choices.items() for way in ways if way[0] is entry]
            common = (choice for choice in choices[0] if all(choice in each for each in choices))
            words += [f"{'if' if holds else 'unless'} {excerpt(text)}" for text, holds in common]
        if entry and self._survey.is_spare(entry) and self._run((None, ()), 1).process.openings:
            message = "Nothing in this file calls it, so the program runs without it."
            notices.append(Notice("flag-ignored", message, "Call it first.", line=entry.lineno))
        place = excerpt(", ".join(filter(None, words)), 160)
        return replace(read, place=place, notices=tuple(notices))

    def _for_any_host(self, way: _Way, index: int, reads: list[ReadConfig]) -> ReadConfig:
        process = self._hosts(way)[0].process
        is_unused = any(each.code in ("limit-lost", "flag-ignored") for each in reads[0].notices)
        if not (process.counts_gpus or process.tf_config.lines or is_unused):
            return reads[0]
        notices = tuple(n for n in reads[0].notices if all(n in each.notices for each in reads))
        return replace(reads[0], notices=notices, on_host=partial(self._on_host, way, index))

    def _on_host(self, way: _Way, index: int, gpu_count: int) -> ReadConfig:
        if (run := self._run(way, gpu_count)).refusal:
            raise run.refusal
        read = deepcopy(next(iter(self._configs(way, run, False)[index:]), run.without_settings()))
        lines = run.process.tf_config.lines
        if read.line in lines.values() and "allow_soft_placement" not in lines:
            read.config.allow_soft_placement = True  # as it is wherever TensorFlow 2 runs eagerly
        return read


def _is_suited(run: Run) -> bool:
    """Whether the code makes its settings, and has all the GPUs that it names."""
    fails = any(notice.code == "code-fails" for notice in run.process.notices)
    return bool(run.process.configs or run.drafts) and not (fails or run.wants_more_gpus)


def _meaning(read: ReadConfig) -> str:
    """What tells one result from another. A note about defaults does not."""
    notices = [each for each in read.notices if each.code != "value-unknown" or each.field]
    later = read.later if read.config.gpu_options.visible_device_list else ()
    return str((read.config, read.env, notices, [e.config for e in (*read.earlier[:1], *later)]))
