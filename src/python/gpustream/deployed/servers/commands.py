"""Finds the server in a command, behind `docker run`, `sh -c`, `env` and the like."""

from __future__ import annotations

import posixpath
import re
from dataclasses import replace
from itertools import takewhile
from typing import Literal, TypeAlias

from gpustream._util.unreadable import Unreadable
from gpustream._util.wording import excerpt
from gpustream.config.notices import Notice
from gpustream.deployed.parts import Part
from gpustream.deployed.servers import images
from gpustream.deployed.servers.docker_run import read_container
from gpustream.deployed.servers.launch import SERVERS, SETTING_FLAG, TRITON, Launch, Word
from gpustream.deployed.servers.shell import Script

_SHELLS = ("sh", "bash", "dash", "ash", "zsh")
_ENGINES = ("docker", "podman", "nvidia-docker", "nerdctl", "docker-compose")
# These may name a server, or quote its flags, without starting it.
_BYSTANDERS = re.compile(r"echo|printf|p?grep|which|type|apt(-get)?|cp|mv|ln|chmod|\[\[?|test|sed")
_STOPPERS = ("kill", "pkill", "killall", "wait", "exit", "return")
_ELSEWHERE = ("ssh", "srun", "sbatch", "kubectl", "gcloud")
_QUOTED_COMMAND = re.compile(rf"({'|'.join(SERVERS)})[\s\\]+-|docker run ")
_MAY_MATTER = re.compile(rf"(?i)serv|python|TF_|\.sh\b|^\$|{SETTING_FLAG.pattern}")
_MAX_WRAPPERS, _MAX_WRAPPER_WORDS = 8, 1000

Program: TypeAlias = tuple[Literal["serving", "triton", "python", "stop", "other"], Launch]


def programs(launch: Launch, depth: int = 0) -> list[Program]:
    """What `launch` comes to. A server or `python -c` has its own arguments alone."""
    if depth > _MAX_WRAPPERS:
        cause = f"commands are nested more than {_MAX_WRAPPERS} deep"
        raise Unreadable("too-deep", cause, launch.line)
    launch = replace(launch, env=dict(launch.env))
    return _behind_wrappers(launch, depth) or [("other", launch)]


def _behind_wrappers(launch: Launch, depth: int) -> list[Program]:
    """On the way, `launch` takes on what the wrappers do to it."""
    words = launch.words
    names = [posixpath.basename(word.text) for word in words]
    asks = {word.text for word in words} & {"--help", "--version"}
    if asks or names[:2] == ["command", "-v"] or (names and _BYSTANDERS.fullmatch(names[0])):
        return []
    for index, (word, name) in enumerate(zip(words, names[:_MAX_WRAPPER_WORDS], strict=False)):
        rest = replace(launch, words=words[index + 1 :])
        option = rest.words[0].text if rest.words else ""
        if re.match(r"[A-Za-z_]\w*=", word.text):  # after env or sudo
            variable, _, value = word.marked.partition("=")
            launch.env[variable] = Word(value, word.line)
        elif name in ("env", "sudo"):
            launch.env = _passed_on(name, names[index + 1 : index + 20], launch.env)
        elif name in _STOPPERS and launch.is_in_shell and {*names[:index]} <= {"sudo", "xargs"}:
            return [("stop", replace(launch, words=words[index:]))]
        elif name in _ELSEWHERE:
            launch.is_elsewhere = True
        elif name in ("tmux", "screen"):
            launch.job = object()
        elif name in _ENGINES and {"stop", "rm", "kill"} & {*names[index + 1 : index + 3]}:
            return [("stop", replace(launch, words=[Word("docker", word.line), *rest.words]))]
        elif name in _ENGINES:
            container = read_container(name, rest)
            return programs(container, depth + 1) if container else []
        elif script := launch.files.get(posixpath.normpath(word.text)):
            runner = names[index - 1] if index else ""
            has_shebang = script.text.startswith("#!") and not runner.startswith("-")
            if has_shebang or runner in (*_SHELLS, "source", "."):
                return _in_script(script, rest, rest.words, depth)
        elif name in _SHELLS and re.fullmatch(r"-\w+", option):
            return _in_shell(rest, depth)
        elif re.fullmatch(r"python[\d.]*", name) and "-c" in names[index + 1 : index + 4]:
            options = names[index + 1 : (start := names.index("-c", index) + 1)]
            if words[start:] and all(each.startswith("-") for each in options):
                return [("python", replace(rest, words=words[start:])), ("other", launch)]
        elif name in SERVERS and (index == 0 or option.startswith(("-", "$"))):
            return [("triton" if name in TRITON else "serving", rest)]
        elif index and _QUOTED_COMMAND.search(word.text):  # for ssh, su, tmux or eval
            return _in_script(Part(word.marked, word.line), rest, [], depth)
    if any(name.startswith("python") or name.endswith(".py") for name in names[:2]):
        return []  # many training scripts have a --per_process_gpu_memory_fraction of their own
    return _by_its_flags(launch)


def _by_its_flags(launch: Launch) -> list[Program]:
    """An image's own entry point gets the arguments, or a program by another name does."""
    words, image = launch.words, "" if launch.is_in_shell else launch.image
    has_own_command = bool(words) and not words[0].text.startswith(("-", "$"))
    flags = [Word(flag[0], w.line) for w in words if (flag := SETTING_FLAG.match(w.text))]
    if not flags and (has_own_command or "devel" in image or not images.SERVING.search(image)):
        _check_scripts_are_here(launch, words[:2])
        return []
    goes_to_image = image and not has_own_command
    if not goes_to_image and not re.search(r"(?i)serv|triton|^\$", words[0].text):
        cause = f"{flags[0].text} goes to a program not known to be TF Serving or Triton"
        if not has_own_command:
            cause += "; if it continues a line, that must end in \\ with no blank after it"
        raise Unreadable("unknown-program", cause, flags[0].line)
    is_triton = any(flag.text.startswith(("--backend", "--tf-")) for flag in flags)
    return [("triton" if is_triton else "serving", replace(launch, words=words[has_own_command:]))]


def _in_shell(shell: Launch, depth: int) -> list[Program]:
    """After `sh -c SCRIPT` the first word is $0, and the rest reach only a script that asks."""
    texts = [each for each in shell.words if not re.fullmatch(r"-\w*|pipefail", each.text)]
    if not texts or not _MAY_MATTER.search(texts[0].text):
        return []
    script, *arguments = texts
    lost = arguments[:1] if re.search(r"\$\{?[@*1-9]", script.text) else arguments
    for word in lost if not re.search(r"\$\{?0", script.text) else ():
        if flag := SETTING_FLAG.match(word.text):
            message = "It goes to the entry point's shell, which does not pass it on."
            fix = "Put it in the shell's command, or write the entry point as a list with no shell."
            shell.note(Notice("limit-lost", message, fix, flag[0]), word.line)
    found = _in_script(Part(script.marked, script.line), shell, arguments[1:], depth)
    if all(kind in ("other", "stop") for kind, _ in found):
        _check_scripts_are_here(shell, [script])
    return found


def _in_script(script: Part, launch: Launch, arguments: list[Word], depth: int) -> list[Program]:
    script.is_read = True
    launches = Script(launch, script, arguments).launches
    return [each for inner in launches for each in programs(inner, depth + 1)]


def _passed_on(wrapper: str, following: list[str], env: dict[str, Word]) -> dict[str, Word]:
    """The variables that `env` or `sudo` leaves to its command."""
    options = " ".join(takewhile(lambda each: each not in SERVERS, following))
    if wrapper == "sudo":
        return env if re.search(r"(?<!\S)(-\w*E|--preserve-env)", options) else {}
    if re.match(r"(-i?|--ignore-environment)(?!\S)", options):
        return {}
    dropped = re.findall(r"(?<!\S)(?:-u ?|--unset[= ])(\w+)", options)
    return {name: word for name, word in env.items() if name not in dropped}


def _check_scripts_are_here(launch: Launch, words: list[Word]) -> None:
    """A TF Serving image that is not seen to start the server may do so in a script of its own."""
    for word in words if images.SERVING.search(launch.image) and not launch.is_in_shell else ():
        for path in word.text.split():
            if path.endswith(".sh") and posixpath.normpath(path) not in launch.files:
                cause = f"this server's image runs {excerpt(path, 120)}, which is not in this file"
                raise Unreadable("script-elsewhere", f"{cause}; check that script", word.line)
