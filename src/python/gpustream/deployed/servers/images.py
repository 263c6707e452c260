"""What is known of the public images of TensorFlow, TF Serving and Triton."""

from __future__ import annotations

import re

SERVING = re.compile(r"(?i)tensorflow[/_-]serving|\btf[_-]?serving")
SERVING_ENTRY = "/usr/bin/tf_serving_entrypoint.sh"  # hands all its arguments to the server

_WITH_ENTRY = re.compile(r"(.*/)?tensorflow/serving(:(?!.*(devel|\$)).*|@.*)?")
_CPU_BUILD = re.compile(
    r"(.*/)?(tensorflow/(serving|tensorflow)|(bitnami|emacski)/tensorflow-serving)"
    r"(:(latest|nightly|devel|[0-9.]+(-?rc[0-9])?)(-(devel|mkl|py3|jupyter|linux_\w+))*(@.*)?)?"
)


def entry_point(image: str) -> list[str]:
    """The program that gets a container's command as its arguments, unless the file replaces it."""
    return [SERVING_ENTRY] if _WITH_ENTRY.fullmatch(image) else []


def is_cpu_build(image: str) -> bool:
    return bool(_CPU_BUILD.fullmatch(image))


def lacks_tensorflow(image: str) -> bool:
    return bool(re.search(r"tritonserver:.*-(vllm|trtllm|pyt)-", image))
