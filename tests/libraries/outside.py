"""Allocating outside every block, and the warning that follows."""

from concurrent.futures import ThreadPoolExecutor


def in_a_thread(function, *args):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *args).result()


def escapes(caplog):
    return [
        each.getMessage() for each in caplog.records if "outside every cap" in each.getMessage()
    ]
