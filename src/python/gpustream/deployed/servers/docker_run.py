"""The container that `docker run` and the like start."""

from __future__ import annotations

import posixpath
import re
from dataclasses import replace

from gpustream.config.notices import Fails
from gpustream.deployed.servers import gpu_requests
from gpustream.deployed.servers.launch import (
    MASK,
    SERVERS,
    SETTING_FLAG,
    Launch,
    Word,
    unknown,
)
from gpustream.deployed.variables import value_unknown

_VERBS = ("run", "create", "exec")
# Every other option of `docker run` takes a value.
_SWITCH = re.compile(
    r"-[ditTPq]+|--(detach|interactive|tty|rm|init|privileged|read-only|publish-all|quiet"
    r"|no-healthcheck|oom-kill-disable|sig-proxy|disable-content-trust|replace|use-api-socket"
    r"|no-deps|service-ports|build)"
)


def read_container(engine: str, launch: Launch) -> Launch | None:
    """What `docker run` starts. The shell's variables stay outside, unless -e names them."""
    texts = [word.text for word in launch.words[:4]]
    verb = next((index for index, text in enumerate(texts) if text in _VERBS), None)
    if verb is None:
        return None
    words = iter(launch.words[verb + 1 :])
    inside = replace(launch, words=[], env={}, files={}, image="", is_in_shell=False)
    is_made_elsewhere = bool({"exec", "compose", "docker-compose"} & {engine, *texts[: verb + 1]})
    inside.asks_for_gpus, options = None if is_made_elsewhere else engine == "nvidia-docker", []
    inside.is_elsewhere |= is_made_elsewhere or bool({"-H", "--context"} & {*texts[:verb]})
    if engine == "nvidia-docker" and "NV_GPU" in launch.env:
        inside.env[MASK] = launch.env["NV_GPU"]
    for word in words:
        if SETTING_FLAG.match(word.text):
            if inside.notices == launch.notices:
                cause = "goes to docker, since it stands before the image"
                cause = f"{word.text.partition('=')[0]} {cause}"
                raise Fails("flag-before-image", cause, word.line)
            inside.image = "?"  # one of the variables before it was the image
            inside.words.append(word)
            break
        if word.text in SERVERS and not is_made_elsewhere:
            inside.image, inside.words = "?", [word]  # a variable or a placeholder hid the image
            break
        if word.text.startswith("$") and not re.search(r"(?i)image|[/:]|tag|img", word.text):
            inside.notices += (value_unknown(word.text, "so any options in it were not checked"),)
            inside.asks_for_gpus = None
        elif not word.text.startswith("-"):
            inside.image = word.text
            break
        elif _SWITCH.fullmatch(word.text.partition("=")[0]):
            options.append((word.text, word))
        else:
            is_long = word.text.startswith("--")
            name, _, value = word.marked.partition("=")
            if not is_long:
                cluster = re.match(r"-[ditTPq]*(.?)=?(.*)", word.marked, re.DOTALL)
                assert cluster is not None
                name, value = f"-{cluster[1]}", cluster[2]
                options += [("-d", word)] if re.match(r"-[itTPq]*d", word.text) else []
            given = Word(value, word.line) if value else next(words, Word("", word.line))
            options.append((name, given))
    for name, given in sorted(options, key=lambda option: option[0] == "--gpus"):
        _apply_option(name, given, launch, inside)
    if is_made_elsewhere:
        effect = "so its own variables and GPUs were not checked"
        inside.notices += (value_unknown(f"container {inside.image}", effect),)
        inside.image = "?"
    has_entry_point = inside.words or any(name == "--entrypoint" for name, _ in options)
    inside.set_command(inside.words if has_entry_point else None, words)
    return inside


def _apply_option(name: str, word: Word, outside: Launch, inside: Launch) -> None:
    if name in ("-e", "--env"):
        variable, equals, value = word.marked.partition("=")
        if equals:
            inside.env[variable] = Word(value, word.line)
        else:
            inside.env[variable] = outside.env.get(variable, Word(unknown(variable), word.line))
    elif name == "--env-file":
        inside.notices += (value_unknown(word.text, "so its variables were not checked"),)
    elif name == "--entrypoint":
        inside.words = [word] if word.text else []
    elif name == "--name":
        inside.place = f"container {word.text}"
        inside.claims |= {word.marked}
    elif name in ("-p", "--publish") and ":" in word.text:
        inside.claims |= {f":{word.marked.rpartition(':')[0]}"}
    elif re.fullmatch(r"-\w*d\w*|--detach(=true)?", name):
        inside.job, inside.is_detached = object(), True
    elif name == "--gpus":
        gpu_requests.ask_with_gpus_option(inside, word)
    elif name in ("--runtime", "--device") and "nvidia" in word.text:
        inside.asks_for_gpus = True
        if word.text.startswith("nvidia.com/gpu="):
            named = (inside.env.get(MASK), word)
            ids = ",".join(each.marked.rpartition("=")[2] for each in named if each)
            inside.env[MASK] = Word(ids, word.line)
    elif name in ("-v", "--volume", "--mount"):
        keyed = dict(re.findall(r"(\w+)=([^,]*)", word.text))
        source, _, target = word.text.partition(":")
        source = keyed.get("source") or keyed.get("src") or source
        target = keyed.get("target") or keyed.get("dst") or target.partition(":")[0]
        source = posixpath.normpath(re.sub(r"(?i)^\$pwd\b", ".", source))
        for path, part in outside.files.items():
            within = path if source == "." else f".{path.removeprefix(source)}"
            if (source == "." and path[0] != "/") or f"{path}/".startswith(f"{source}/"):
                inside.files[posixpath.normpath(posixpath.join(target, within))] = part
