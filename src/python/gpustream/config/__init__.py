"""Reading and writing TensorFlow's ConfigProto in the forms that people hold it in."""

from gpustream.config.form_names import READ_FORMS, WRITE_FORMS
from gpustream.config.limits import check_device_count
from gpustream.config.notices import NOTICE_CODES, Notice, ReadConfig
from gpustream.config.reading import (
    error_line,
    load_config,
    parse_config,
    read_config,
    read_configs,
)
from gpustream.config.schema import ConfigProto
from gpustream.config.writing import dump_config

__all__ = [
    "NOTICE_CODES",
    "READ_FORMS",
    "WRITE_FORMS",
    "ConfigProto",
    "Notice",
    "ReadConfig",
    "check_device_count",
    "dump_config",
    "error_line",
    "load_config",
    "parse_config",
    "read_config",
    "read_configs",
]
