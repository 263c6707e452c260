"""What priorities, pacing and partitions do to tail latency, and what they cost in throughput."""

from gpustream.bench.arm_result import ArmResult
from gpustream.bench.report import LeftOut, Note, Report
from gpustream.bench.runner import run

__all__ = ["ArmResult", "LeftOut", "Note", "Report", "run"]
