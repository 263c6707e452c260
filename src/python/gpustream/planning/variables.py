"""Environment variables: how TensorFlow reads their values, and which names exist."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from gpustream._util.wording import nearest, quote
from gpustream.planning.findings import Findings


def parse_integer(text: str, bits: int = 32) -> int | None:
    """`text` as TensorFlow reads an integer; Python's `int` accepts more."""
    match = re.fullmatch(r"\s*([+-]?)0*([0-9]{1,19})\s*", text, re.ASCII)
    number = int(match[1] + match[2]) if match else None
    return number if number is not None and -(1 << bits - 1) <= number < 1 << bits - 1 else None


@dataclass(frozen=True)
class Syntax:
    """The values that a variable takes. `parse` gives None for any other."""

    expected: str
    parse: Callable[[str], int | str | None]


def one_of(*words: str, any_case: bool = False) -> Syntax:
    def parse(text: str) -> str | None:
        word = text.lower() if any_case else text
        return word if word in words else None

    return Syntax(f"{', '.join(words[:-1])} or {words[-1]}", parse)


def count(bits: int = 32) -> Syntax:
    def parse(text: str) -> int | None:
        number = parse_integer(text, bits)
        return None if number is None or number < 0 else number

    return Syntax("a whole number, 0 or more", parse)


_TRUTH = {"true": True, "false": False}
TEXT = Syntax("text", str)
INTEGER = Syntax("a whole number", parse_integer)
LONG_INTEGER = Syntax("a whole number", lambda text: parse_integer(text, 64))
EXACT_BOOLEAN = Syntax("true or false, in lower case", _TRUTH.get)
BOOLEAN = Syntax(
    "0, 1, true or false", lambda text: {**_TRUTH, "0": False, "1": True}.get(text.lower())
)


@dataclass(frozen=True)
class Variable:
    name: str
    syntax: Syntax

    def read(self, env: Mapping[str, str], findings: Findings) -> int | str | None:
        """The value, or None if it is unset, empty or (with a warning) malformed."""
        if not (text := env.get(self.name)):
            return None
        if (value := self.syntax.parse(text)) is None:
            message = f"{quote(text)} is not understood, so the variable has no effect."
            findings.add("variable-malformed", self.name, message, self.fix)
        return value

    def require(self, env: Mapping[str, str], findings: Findings) -> int | str | None:
        """The value of a variable that stops TensorFlow from starting a GPU if it is malformed."""
        if (text := env.get(self.name)) is None:
            return None
        if (value := self.syntax.parse(text)) is None:
            message = f"{quote(text)} is not understood, and TensorFlow fails to start a GPU."
            findings.refuse("variable-fatal", self.name, message, self.fix)
        return value

    @property
    def fix(self) -> str:
        return f"Set it to {self.syntax.expected}, or unset it."


# TensorFlow's variables that are no setting here, by what each takes.
_OTHERS_BY_SYNTAX = {
    BOOLEAN: """
        TF_SYNC_ON_FINISH TF_DETERMINISTIC_ALLOCATOR TF_FORCE_UNIFIED_MEMORY
        TF_CPU_ALLOCATOR_USE_BFC TF_ONEDNN_USE_SYSTEM_ALLOCATOR TF_ENABLE_ONEDNN_OPTS
        TF_USE_EIGEN_PARALLEL_FOR_IN_WORK_SHARDER TF_ONEDNN_THREADPOOL_USE_CALLER_THREAD
        TF_LOG_XLA_ACTIVITY
    """,
    EXACT_BOOLEAN: "TF_ENABLE_GPU_GARBAGE_COLLECTION",
    LONG_INTEGER: """
        TF_GPU_HOST_MEM_LIMIT_IN_MB TF_CUDA_MALLOC_ASYNC_SUPPORTED_PREALLOC
        TF_CPU_BFC_MEM_LIMIT_IN_MB TF_MKL_ALLOC_MAX_BYTES TF_CUDNN_WORKSPACE_LIMIT_IN_MB
        TF_CUBLAS_WORKSPACE_LIMIT_IN_MB TF_CUFFT_WORKSPACE_LIMIT_IN_MB TF_NUM_BATCH_THREADS
        TF_GRPC_WORKER_CACHE_THREADS TF_GRPC_WORKER_CACHE_QUEUES TF_DEBUG_LOG_VERBOSITY
        TF_WORKER_NUM_FORWARDED_LOG_MESSAGES TF_WORKER_NUM_WARNING_ERROR_LOG_IN_STATUS
    """,
    TEXT: """
        TF_PLUGGABLE_DEVICE_LIBRARY_PATH TF_BFC_MEMORY_DUMP TF_CPP_VMODULE TF_GPU_DEBUG_OPS_TO_LOG
        TF_CPU_DEBUG_OPS_TO_LOG TF_DEBUG_OPS_TO_LOG_NODEDEFS TF_NODE_FILE_WRITER_DIRECTORY
        TF_DUMP_GRAPH_PREFIX TF_DUMP_GRAPH_FMT TF_DUMP_GRAPH_GROUPS TF_DUMP_GRAPH_NAME_FILTER
        TF_DUMP_GRAPH_WRAPPED TF_DETERMINISTIC_OPS TF_XLA_FLAGS TF_CONFIG TF_ENABLED_DEVICE_TYPES
    """,
}
_OTHERS = {
    name: Variable(name, syntax)
    for syntax, names in _OTHERS_BY_SYNTAX.items()
    for name in names.split()
}
_THREAD_MODE = Variable(
    "TF_GPU_THREAD_MODE", one_of("global", "gpu_private", "gpu_shared", any_case=True)
)
_THREAD_COUNT = Variable(
    "TF_GPU_THREAD_COUNT",
    Syntax("a whole number, 1 or more", lambda text: count().parse(text) or None),
)
_DEVICE_LIMIT = Variable("TF_PER_DEVICE_MEMORY_LIMIT_MB", LONG_INTEGER)
_SCHEDULE = Variable(
    "TF_CUDA_PLATFORM_GPU_DEVICE_SCHEDULE", one_of("spin", "yield", "blocking_sync")
)
_FATAL = {variable.name for variable in (_THREAD_MODE, _THREAD_COUNT, _DEVICE_LIMIT, _SCHEDULE)}

MPS_LIMIT = "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"
_NOT_TENSORFLOWS = ("CUDA_DEVICE_ORDER", "CUDA_DEVICE_MAX_CONNECTIONS", "GPUSTREAM_SIMULATE")
_FAMILIES = (
    "TF_RUN_HANDLER_",
    "TF_CUDNN_",
    "TF_FP16_",
    "TF_AUTO_MIXED_PRECISION_",
    "TF_GPU_CUPTI_",
)
# Names that are often quoted but that TensorFlow 2.21 does not read, with what does the job.
_FOLKLORE = {
    "TF_CPP_MIN_VLOG_LEVEL": "TF_CPP_MAX_VLOG_LEVEL",
    "TF_CUDA_HOST_MEM_LIMIT_IN_MB": "TF_GPU_HOST_MEM_LIMIT_IN_MB",
    "TF_NUM_INTRA_THREADS": "TF_NUM_INTRAOP_THREADS",
    "TF_NUM_INTER_THREADS": "TF_NUM_INTEROP_THREADS",
    "TF_USE_PER_SESSION_THREADS": "the config's use_per_session_threads",
    "TF_CPP_VLOG_FILENAME": None,
    "TF_CPP_LOG_THREAD_ID": None,
    "TF_GPU_CONTEXT_COUNT": None,
}
_MISSPELLING_SIMILARITY = 0.86
_MAX_NAME_CHARACTERS = 200

# Names that people make up, by what they hope to set, with what does the job. The first fits.
_WISHES = {
    "GROWTH": "TF_FORCE_GPU_ALLOW_GROWTH=true",
    "FRAC|PERCENT": "the config's per_process_gpu_memory_fraction",
    "MEM|VRAM": "the config's memory_limit_mb",
    "PRIORITY": "the priority of the config's virtual_devices",
    "THREAD|PARALLELISM": "TF_NUM_INTRAOP_THREADS and TF_NUM_INTEROP_THREADS",
    "PLACEMENT": "the config's allow_soft_placement or log_device_placement",
    "ALLOCATOR": "TF_GPU_ALLOCATOR",
    "GPU|DEVICE": "CUDA_VISIBLE_DEVICES, or the config's gpu_options",
}
# Terraform's variables begin with TF_ too. Without the prefix, only names about GPU memory count.
_MEANT_FOR_TENSORFLOW = re.compile(
    r"(?:TF|TENSORFLOW)_(?!VAR_|TOKEN_|CLI_)|.*(?:ALLOW|MEMORY)_GROWTH"
    r"|(?!TF_)(?:.*_)?(?:GPU|CUDA|XLA)_(?:.*_)?MEM.*(?:FRAC|LIMIT|PERCENT)"
)
# These are read, and are about none of the settings here.
_READ_ELSEWHERE = (*_FAMILIES, "TF_MKL_", "TF_USE_SINGLE_THREAD_MLIR_CONTEXT")


def check_gpu_start(env: Mapping[str, str], findings: Findings) -> None:
    """The variables that TensorFlow cannot start a GPU device with."""
    if _THREAD_MODE.require(env, findings) not in (None, "global"):
        _THREAD_COUNT.require(env, findings)
    _DEVICE_LIMIT.require(env, findings)
    _SCHEDULE.require(env, findings)


def tensorflow_only(env: Mapping[str, str]) -> list[str]:
    """The variables in `env` that tune TensorFlow and are no setting of gpustream's."""
    return sorted((_OTHERS.keys() | _FATAL) - {"TF_ENABLED_DEVICE_TYPES"} & env.keys())


def check_names(env: Mapping[str, str], settings: Iterable[str], findings: Findings) -> None:
    """Report misspelt and made-up names, and malformed values other than the `settings`'."""
    known = {*settings, *_OTHERS, *_FATAL, *_NOT_TENSORFLOWS}
    for name in sorted(env):
        if name in _OTHERS:
            _OTHERS[name].read(env, findings)
        elif name in _FOLKLORE:
            fix = f"Use {_FOLKLORE[name]}." if _FOLKLORE[name] else "Unset it."
            findings.add("variable-misspelt", name, "TensorFlow 2.21 does not read this.", fix)
        elif name not in known and (meant := _meant(name, known)):
            message = f"No such variable is read; it looks like {meant}."
            findings.add("variable-misspelt", name, message, f"Rename it to {meant}.")
        elif name not in known and name != MPS_LIMIT and (instead := _wished_for(name)):
            message = (
                "Neither TensorFlow 2.21 nor gpustream reads this, so the plan leaves it out. It "
                "has an effect only if something else in the process applies it."
            )
            findings.add("variable-unknown", name, message, f"Use {instead}.")


def _wished_for(name: str) -> str | None:
    upper = name[:_MAX_NAME_CHARACTERS].strip().upper()
    if name.startswith(_READ_ELSEWHERE) or not _MEANT_FOR_TENSORFLOW.match(upper):
        return None
    if upper.startswith("CUDA_MPS_"):
        return MPS_LIMIT
    return next((job for words, job in _WISHES.items() if re.search(words, upper)), None)


def _meant(name: str, known: set[str]) -> str | None:
    upper = name.strip().upper()
    if upper.startswith(_FAMILIES):
        return nearest(upper, known, cutoff=0.93)
    if upper.startswith(("TF_", "CUDA_", "GPUSTREAM_")):
        return nearest(upper, known, _MISSPELLING_SIMILARITY)
    return f"TF_{upper}" if f"TF_{upper}" in known and upper.count("_") > 1 else None
