"""Kubernetes and Compose files: each container that is a server, and each config that is data."""

from __future__ import annotations

import posixpath
import re
import shlex
from collections.abc import Iterator
from dataclasses import replace

from gpustream._util.unreadable import Unreadable
from gpustream.config.field_lines import FieldLines
from gpustream.config.formats.named_fields import read_dict
from gpustream.config.notices import Found, Notice
from gpustream.deployed.parts import Part, TextReader
from gpustream.deployed.servers import gpu_requests
from gpustream.deployed.servers.launch import SETTING_FLAG, Launch, Word, no_config, shown, unknown
from gpustream.deployed.servers.processes import Processes
from gpustream.deployed.servers.shell_syntax import Variables
from gpustream.deployed.servers.yaml_nodes import Node, load_documents
from gpustream.deployed.variables import TENSORFLOWS, value_unknown

_MAX_SESSION_ARGUMENTS = 10_000
_MAX_REPLICAS = 64
_NOT_CHECKED = "so its variables were not checked"

_ConfigMaps = dict[tuple[str, str], dict[str, Part]]  # by namespace and name, and then by key


def read_manifests(text: str, reader: TextReader) -> list[Found]:
    try:
        documents = load_documents(text)
    except Unreadable:
        if re.search(r"(?m)^(apiVersion|services|kind):", text):
            raise
        return []
    objects = [item for each in documents for item in each["items"].items() or [each]]
    maps = {_identity(each): _entries(each) for each in objects if each["kind"].text == "ConfigMap"}
    parts = [part for entries in maps.values() for part in entries.values()]
    processes, with_gpus = Processes(reader), list[Launch]()
    for each in objects:
        inline = {name: node["content"] for name, node in each["configs"].pairs().items()}
        configs = {name: node.part(f"config {name}") for name, node in inline.items() if node}
        parts += configs.values()
        parts += (node.part(f"Secret, key {k}") for k, node in each["stringData"].pairs().items())
        launches = list(_services(each, configs)) or list(_containers(each, maps))
        for node, launch in launches:
            scripts = (node[key].part() for key in ("source", "script") if node[key].text)
            processes.read_parts(scripts, launch)  # as in Argo and Tekton
            processes.start(launch)
            parts += (part for part in launch.files.values() if part not in parts)
            with_gpus += [launch] if launch.asks_for_gpus is not False else []
        processes.found += _stray_flags(each, [launch for _, launch in launches])
        nodes = each.descendants() if "tf_session_args" in text else ()
        arguments = (node["tf_session_args"] for node in nodes)
        processes.found += (_session_arguments(node) for node in arguments if node)
    # A mounted file, such as a program or a config.pbtxt, is for each container's own GPUs.
    mounts = [(each, [p for p in each.files.values() if not p.is_read]) for each in with_gpus]
    for launch, unread in mounts:
        for part in unread:
            place = ", ".join(filter(None, (launch.place, part.place)))
            processes.read_parts([replace(part, place=place, is_read=False)], launch)
            part.is_read = True
    processes.read_parts(parts)
    if not processes.results():  # a workflow, a chart's values or a ConfigMap may set variables
        for node in (node for each in objects for node in each.descendants()):
            if any(map(TENSORFLOWS.match, env := _environment(node))):
                processes.start(Launch([], node.line, env))
    if not (found := processes.results()) and any(e["kind"] or e["services"] for e in objects):
        raise no_config("manifest")
    return found


def _stray_flags(resource: Node, launches: list[Launch]) -> Iterator[Found]:
    """A refusal for a flag that reaches no command, as in a patch or in a chart's values."""
    if resource["kind"].text in ("ConfigMap", "Secret", "CustomResourceDefinition"):
        return
    commands = ""
    for launch in launches:
        texts = [word.text for word in launch.words] + [part.text for part in launch.files.values()]
        command = " ".join(texts)
        commands += command + " ".join(w.text for name, w in launch.env.items() if name in command)
    for holder in resource.descendants() if launches or resource["kind"] else ():
        values = (node for key, node in holder.pairs().items() if key not in ("source", "script"))
        for node in (*holder.items(), *values):
            if (flag := SETTING_FLAG.search(node.text)) and flag[0] not in commands:
                cause = f"{flag[0]} is not among a container's arguments"
                yield Unreadable("flag-outside-command", cause, node.part().line_of(flag[0]))


def _environment(node: Node) -> dict[str, Word]:
    """Variables as a mapping, or as a list of NAME=VALUE or of entries with a name and a value."""
    env = {}
    for item in node.items():
        name, equals, value = item.text.partition("=")
        if entry := item["name"].text:
            name, equals, value = entry, item["value"].text, item["value"].text
        env[name] = Word(_filled(value) if equals else unknown(name), item.line)
    for name, item in node.pairs().items():
        is_boolean = item.text in ("True", "TRUE", "False", "FALSE") and not item.raw.style
        value = item.text.lower() if is_boolean else _filled(item.text)
        env[name] = Word(
            value if item.text or item.raw.tag.endswith(":str") else unknown(name), item.line
        )
    return env


def _replicas(count: Node) -> range:
    is_known = re.fullmatch(r"[0-9]{1,9}", text := shown(_filled(count.text)))
    return range(min(int(text), _MAX_REPLICAS) or 1 if is_known else 1)


def _identity(resource: Node) -> tuple[str, str]:
    return resource["metadata"]["namespace"].text, resource["metadata"]["name"].text


def _entries(config_map: Node) -> dict[str, Part]:
    name = _identity(config_map)[1]
    entries = {**config_map["data"].pairs(), **config_map["binaryData"].pairs()}
    return {key: node.part(f"ConfigMap {name}, key {key}") for key, node in entries.items()}


def _containers(resource: Node, maps: _ConfigMaps) -> Iterator[tuple[Node, Launch]]:
    """Wherever they stand, so that custom resources such as KServe's are read too."""
    namespace, name = _identity(resource)
    spaces = (namespace, "")  # a resource without a namespace may be in any
    visible = {key[1]: each for key, each in maps.items() if key[0] in spaces or not namespace}
    visible |= {key[1]: each for key, each in maps.items() if key[0] == namespace}
    nodes = list(resource.descendants())
    volumes = {each["name"].text: each for node in nodes for each in node["volumes"].items()}
    pod_of = {id(each.raw): node for node in nodes for each in node["containers"].items()}
    launches = []
    for node in nodes:
        fields = node.pairs()
        if not (fields.keys() & {"image", "args"}) or "exec" in fields:
            continue
        owner = f"{resource['kind'].text} {name}".strip()
        container = node["name"].text and f"container {node['name'].text}"
        launch = Launch([], node.line, image=node["image"].text or "?")
        launch.place = ", ".join(filter(None, (owner, container)))
        _add_variables(launch, node, visible)
        command, arguments = (
            [_with_references(each.word, launch.env) for each in node[key].items()]
            for key in ("command", "args")
        )
        launch.set_command(command or None, arguments)
        resources = node["resources"]
        amounts = resources["requests"].pairs() | resources["limits"].pairs() | resources.pairs()
        gpu_requests.ask_kubernetes(launch, {key: each.word for key, each in amounts.items()})
        for mount in node["volumeMounts"].items():
            launch.files |= _mounted(mount, volumes.get(mount["name"].text, Node()), visible)
        launches.append((node, launch, pod_of.get(id(node.raw))))
    pods = {pod: [each for _, each, its in launches if its is pod] for _, _, pod in launches if pod}
    for containers in pods.values():
        gpu_requests.add_up_pod(containers)
    for node, launch, pod in launches:
        # Pods may land on one host, and each container with GPUs of its own has them to itself.
        field = launch.gpu_request.field if launch.gpu_request else ""
        if pod is None or (launch.asks_for_gpus and not field.endswith(".shared")):
            yield node, replace(launch, branch={"GPUs": node})
            continue
        for replica in _replicas(resource["spec"]["replicas"]):
            yield node, replace(launch, job=object(), branch={"GPUs": None, (pod, replica): None})


def _add_variables(launch: Launch, container: Node, maps: dict[str, dict[str, Part]]) -> None:
    for source in container["envFrom"].items():
        name = source["configMapRef"]["name"].text
        if name and name not in maps:
            launch.notices += (value_unknown(f"ConfigMap {name}", _NOT_CHECKED),)
        if secret := source["secretRef"]["name"].text:
            launch.notices += (value_unknown(f"Secret {secret}", _NOT_CHECKED),)
        for key, part in maps.get(name, {}).items():
            launch.env[source["prefix"].text + key] = _as_variable(part)
    for variable in container["env"].items():
        name, reference = variable["name"].text, variable["valueFrom"]["configMapKeyRef"]
        entry = maps.get(reference["name"].text, {}).get(reference["key"].text)
        if variable["valueFrom"]:
            word = _as_variable(entry) if entry else Word(unknown(name), variable.line)
        else:
            word = _with_references(Word(variable["value"].text, variable.line), launch.env)
        launch.env[name] = word


def _as_variable(entry: Part) -> Word:
    entry.is_read |= entry.text.startswith("-")  # flags, which count where they are filled in
    return Word(entry.text, entry.line)


def _with_references(word: Word, env: dict[str, Word]) -> Word:
    """Kubernetes fills in $(NAME) from the container's variables."""

    def value(match: re.Match[str]) -> str:
        if not match[1]:
            return "$"
        known = env.get(match[1])
        return known.marked if known and len(known.marked) < 4096 else unknown(match[1])

    return Word(re.sub(r"\$\$|\$\(([A-Za-z_][\w.-]*)\)", value, word.marked), word.line)


def _mounted(mount: Node, volume: Node, maps: dict[str, dict[str, Part]]) -> dict[str, Part]:
    files: dict[str, Part] = {}
    for source in (volume, *volume["projected"]["sources"].items()):
        entries = maps.get(source["configMap"]["name"].text, {})
        items = source["configMap"]["items"].items()
        paths = {item["path"].text: item["key"].text for item in items} or {k: k for k in entries}
        files |= {path: entries[key] for path, key in paths.items() if key in entries}
    folder, only = mount["mountPath"].text, mount["subPath"].text
    if only:
        return {posixpath.normpath(folder): files[only]} if only in files else {}
    return {posixpath.normpath(posixpath.join(folder, path)): part for path, part in files.items()}


def _services(file: Node, configs: dict[str, Part]) -> Iterator[tuple[Node, Launch]]:
    """Compose runs them all at once, apart from those of profiles that are not asked for."""
    for name, own in (services := file["services"].pairs()).items():
        base = "" if own["extends"]["file"] else (own["extends"]["service"] or own["extends"]).text
        service = Node(own.raw, services.get(base, Node()))
        launch = _service(name, service, configs)
        if profiles := service["profiles"].items():
            launch.branch = {"profile": profiles[0].text}
        for _ in _replicas(service["deploy"]["replicas"] or service["scale"]):
            yield service, replace(launch, job=object())


def _service(name: str, service: Node, configs: dict[str, Part]) -> Launch:
    line = service.line if service else 1
    launch = Launch([], line, _environment(service["environment"]), place=f"service {name}")
    launch.image = shown(_filled(service["image"].text)) or "?"
    entry_point = _compose_words(service["entrypoint"]) if service["entrypoint"] else None
    launch.set_command(entry_point, _compose_words(service["command"]))
    if service["env_file"]:
        launch.notices += (value_unknown("env_file", _NOT_CHECKED),)
    if service["extends"]:
        message = "Only keys that it lacks, from a service of this file, were inherited."
        fix = "Check what `docker compose config` prints."
        launch.notices += (Notice("value-unknown", message, fix, "extends"),)
    _reserve_gpus(launch, service)
    for config in service["configs"].items():
        source = config.text or config["source"].text
        if source in configs:
            launch.files[config["target"].text or f"/{source}"] = configs[source]
    return launch


def _reserve_gpus(launch: Launch, service: Node) -> None:
    def filled(nodes: list[Node]) -> Word | None:
        text = ",".join(_filled(node.text) for node in nodes)
        return Word(text, nodes[0].line) if text else None

    has_other_way = service["runtime"] or service["extends"] or service["devices"]
    launch.asks_for_gpus = service["runtime"].text == "nvidia" or (None if has_other_way else False)
    if service["gpus"].text:
        gpu_requests.ask_docker(launch, "gpus", service["gpus"].word, None)
    reserved = service["deploy"]["resources"]["reservations"]["devices"]
    for device in (*service["gpus"].items(), *reserved.items()):
        count, ids = filled([device["count"]]), filled(device["device_ids"].items())
        gpu_requests.ask_docker(launch, "devices", count, ids)


def _compose_words(node: Node) -> list[Word]:
    """A list, or a string that Compose splits as a shell would, without running one."""
    if not node.text:
        return [Word(_filled(item.text), item.word.line) for item in node.items()]
    try:
        words = shlex.split(_filled(node.text))
    except ValueError:
        raise Unreadable("quote-open", "a quote is never closed", node.line) from None
    part = node.part()
    return [Word(word, part.line_of(word)) for word in words]


def _filled(text: str) -> str:
    """Compose fills in ${NAME} from the shell that runs it, which the file does not show."""
    return "$".join(Variables({}).expand(piece) for piece in text.split("$$"))


def _session_arguments(node: Node) -> Found:
    """RLlib's `tf_session_args`, in an experiment's YAML or JSON."""
    places: list[tuple[str, int]] = []

    def value(node: Node, path: str) -> object:
        places.append((path, node.line))
        if len(places) > _MAX_SESSION_ARGUMENTS or path.count(".") > 20:
            raise Unreadable("too-large", "tf_session_args is too large")
        if node.raw.id == "mapping":
            return {key: value(each, f"{path}.{key}") for key, each in node.pairs().items()}
        if node.raw.id == "sequence":
            return [value(each, f"{path}.{index}") for index, each in enumerate(node.items())]
        if node.raw.tag.endswith(":bool"):
            return node.text.lower() in ("true", "yes", "on")
        return node.text if node else None  # protobuf's JSON takes a number as text

    try:
        read = read_dict(value(node, ""), "json")
    except Unreadable as fault:
        return fault.replace(cause=f"tf_session_args: {fault.cause}", line=node.line)
    lines = FieldLines.of(places)
    return replace(read, form="manifest", place="tf_session_args", line=node.line, lines=lines)
