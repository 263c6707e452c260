"""Which of TensorFlow's functions make its devices, as seen in TensorFlow 2.21 with Keras 3.

Each pattern is for a name without `tensorflow.` and `compat.v1.`, with `()` for a call's result.
"""

from __future__ import annotations

import re
from typing import Literal

#: These make the devices whatever `tf.config` says. The last of their parameters is the config.
PROBES = {
    **{"gpu_device_name": (), "is_gpu_available": (), "list_local_devices": ("session_config",)},
    "create_local_server": ("config",),
    "Server": ("server_or_cluster_def", "job_name", "task_index", "protocol", "config"),
}
_HARMLESS = re.compile(
    r"(config|debugging|autograph|logging|flags|app|sysconfig|compat|nest|errors|gfile|io\.gfile"
    r"|python\.(platform|util)|distribute\.cluster_resolver)\..*"
    r"|experimental\.numpy\.experimental_enable.*|(lite|train)\.[\w.]+"
    r"|get_logger.*|test\.is_built\w+|(\w+\.)*set_(random_)?seed|(en|dis)able_\w+|executing_eagerly"
    r"|(reset|get)_default_graph.*|Graph.*|Run(Options|Metadata)|function|custom_gradient|name_scope"
    r"|Tensor(Spec|Shape)|as_dtype|\w+_initializer|io\.(\w+Feature|TFRecordWriter.*)|data\.Options"
    r"|distribute\.get_strategy|__version__.*|keras\.("
    r"(mixed_precision|callbacks|regularizers|constraints|datasets|optimizers\.schedules)\..*"
    r"|(initializers|losses)\.[A-Z]\w+|(layers\.)?Input(Layer)?"
    r"|layers\.(Dense|Conv\dD|Flatten|Activation|(Max|Average)Pool(ing)?\dD)"
    r"|backend\.(clear_session|backend|(set_)?(floatx|epsilon|image_data_format|session))"
    r"|backend\.tensorflow_backend\.set_session|preprocessing\.(image|sequence|text)\..*"
    r"|utils\.(to_categorical|get_file|get_custom_objects.*|register_keras_serializable))"
)
_IN_ANY_MODE = re.compile(
    r"config\.(\w+\.)?(list_logical_devices|get_memory_info)"
    r"|distribute\.(\w+\.)?(Mirrored|OneDevice)Strategy"
)
_WHEN_EAGER = re.compile(
    r"constant|Variable|convert_to_tensor|zeros|ones|fill|eye|range|linspace|cast|add|multiply"
    r"|matmul|reshape|concat|stack|reduce_\w+|device|random[._](normal|uniform)|io\.read_file"
    r"|sqrt|square|exp|abs|subtract|divide|transpose|expand_dims|squeeze|one_hot|(zeros|ones)_like"
    r"|keras\.\w+\.\w+_dataset_from_\w+|random\.stateless_\w+|train\.Checkpoint\(\)\.(restore|save)"
    r"|(math|linalg|nn|image|strings)\.[a-z]\w+|data\.\w*Dataset(\.\w+)?|saved_model\.load"
    r"|summary\.create_file_writer|keras\.((models|saving)\.load_model|applications\.(\w+\.)?[A-Z]\w+"
    r"|(optimizers|metrics)\.[A-Z]\w+|layers\.(Dropout|LSTM|GRU|(Dense|Conv\dD|Embedding)\(\))"
    r"|.*\.(fit|predict|evaluate))"
)
# In a graph, ops are only recorded. These may open a session of their own.
_MAY_RUN_A_GRAPH = re.compile(
    r"(keras|estimator|distribute)\.(applications.*|.*(Strategy|load_model|_weights|_session"
    r"|\.(fit|predict|evaluate|train)\w*))|train\.Supervisor\(\)\..*"
)


def in_tensorflow(path: str) -> str:
    """The name in the form that the patterns take, or "" if it is not TensorFlow's."""
    if re.match(r"(tf_)?keras\.|tensorflow_(hub|datasets)\.", path):
        return path.removeprefix("tf_")
    found = re.match(r"(tensorflow|tf)\.(?:(?:_api|compat)\.v[12]\.|python\.(?=keras))*(.*)", path)
    return found[2] if found else ""


def traces_a_function(name: str) -> Literal["yes", "no", "maybe"]:
    """In TensorFlow 2, that makes the devices even while a graph is built."""
    if re.fullmatch(r"data\.(TFRecordDataset|.*\.(map|filter|from_generator))", name):
        return "yes"
    return "maybe" if name in ("cond", "while_loop", "map_fn") else "no"


def makes_devices(name: str, is_eager: bool, builds_layers: bool) -> Literal["yes", "no", "maybe"]:
    """A Sequential `builds_layers` at once if it gets some with weights and the input's shape."""
    if _IN_ANY_MODE.fullmatch(name):
        return "yes"
    if not is_eager:
        return "maybe" if _MAY_RUN_A_GRAPH.fullmatch(name) else "no"
    if re.fullmatch(r"keras.*Sequential(\(\)\.add)?", name):
        return "yes" if builds_layers else "no"
    return "no" if _HARMLESS.fullmatch(name) else "yes" if _WHEN_EAGER.fullmatch(name) else "maybe"
