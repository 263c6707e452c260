"""Generated scripts: what is read of each server is what bash starts it with, or is refused."""

import random
import shutil
import subprocess
from collections import defaultdict

import pytest

from gpustream import InputError
from gpustream.config.notices import ReadConfig
from gpustream.loading import read_configs

MASK = "CUDA_VISIBLE_DEVICES"
SERVER = "tensorflow_model_server"
# Prints the command's number, its flag, and the variable if a child process would get it.
STAND_IN = f"""{SERVER}() {{
  echo "${{1#*=}} ${{2#*=}} $([[ ${{{MASK}@a}} == *x* ]] && echo ${{{MASK}-none}} || echo none)" >&3
}}"""


def block(rng, depth, functions, is_function):
    def inner():
        return block(rng, depth - 1, functions, is_function)

    def command():
        name, n = rng.choice(["F", "F", "G", MASK, MASK]), rng.randint(1, 3)
        test, function = rng.choice(['[ "$X" ]', '[ "$Y" ]']), rng.choice(functions or [":"])
        simple = [f"{name}={n}", f"export {name}={n}", f"export {name}", "F=$G", "SERVE", "SERVE"]
        simple += [f"{function} {n}", f"{name}={n} {function} 3", f"unset {MASK}"]
        simple += [f"local {name}={n}", "F=$1", f"{test} && return", "shift"] * is_function
        rare = [f"G={n} F=$G", "((F++))", "let F=3", f"export -n {name}", f": $((F={n}))"]
        rare += [f"eval F={n}", f"printf -v F {n}", f"unset F; F=${{F-{n}}}", f"declare {name}={n}"]
        rare += [f"set -- {n} 2", f"read F <<< {n}", f"F+={n}", f"{MASK}={n} SERVE"]
        a, b = rng.choice(simple), rng.choice(simple + rare)
        joined = [f"{test} && {a}", f"{test} && {a} || {b}", f"{test} || {a} && {b}"]
        joined += [f"{a} | :", f": | {a}", f"{a} && {b} & wait", f"{test} &&\n{a} &&\n{b}"]
        nested = [
            lambda: f"( {inner()}\n)",
            lambda: f"if {test}; then {inner()}\nfi",
            lambda: f"if {test}; then {inner()}\nelse {inner()}\nfi",
            lambda: f"case $X in\n1) {inner()};;\n*) {inner()};;\nesac",
            lambda: f"for i in 1 2 3; do {inner()}\ndone",
            lambda: f"for {name} in {{1..2}}; do {inner()}\ndone",
            lambda: f"for i in $X $Y $X $Y; do {inner()}\ndone",
            lambda: (
                f"for i in 1 2; do {inner()}\n{test} && {rng.choice(['break', 'continue'])}"
                f"\n{inner()}\ndone"
            ),
            lambda: f"{{ {inner()}\n}}{rng.choice(['', ' | :', f' && {a}'])}",
        ]
        if depth and rng.random() < 0.25:
            return rng.choice(nested)()
        return rng.choice(rng.choices([simple, rare, joined], [8, 1, 2])[0])

    return rng.choice(["\n", "; "]).join(command() for _ in range(rng.randint(1, 3)))


def script(seed):
    rng = random.Random(seed)
    text = (
        f"#!/bin/bash\nF=1 G=2\nf() {{\n{block(rng, 1, [], True)}\n}}\n"
        f"g() {{\n{block(rng, 1, ['f'], True)}\n}}\n{block(rng, 2, ['f', 'g'], False)}\nSERVE\n"
    )
    first, *pieces = text.split("SERVE")
    flags = "--tensorflow_inter_op_parallelism={} --tensorflow_intra_op_parallelism=$F"
    return first + "".join(f"{SERVER} {flags.format(n)}{p}" for n, p in enumerate(pieces, 1))


def compare(seed):
    """How many of bash's starts were read exactly. The others must have been left open."""
    text, read, refused_lines = script(seed), defaultdict(set), set()
    try:
        results = read_configs(text.encode())
    except InputError as error:  # its only server is refused
        results = [error]
    for each in results:
        if isinstance(each, ReadConfig):
            unknown = {notice.field for notice in each.notices if notice.code == "value-unknown"}
            is_open = MASK in unknown
            mask = None if is_open else each.env.get(MASK, "none")
            flag = None if unknown - {MASK} else each.config
            number = each.config.inter_op_parallelism_threads
            read[number].add((flag and str(flag.intra_op_parallelism_threads), mask))
        else:
            refused_lines.add(int(str(each).partition("line ")[2].partition(":")[0]))
    runs = f'{STAND_IN}\nS=$1; set --; for X in "" 1; do for Y in "" 1; do (eval "$S") done done'
    printed = subprocess.run(
        ["bash", "-c", f"exec 3>&1\n{runs}", "bash", text], capture_output=True, text=True, env={}
    ).stdout
    exact = 0
    for number, flag, mask in {tuple(line.split(" ")) for line in printed.splitlines()}:
        line = text[: text.index(f"inter_op_parallelism={number} ")].count("\n") + 1
        exact += (flag, mask) in read[int(number)]
        allowed = {(f, m) for f in (flag, None) for m in (mask, None)}
        assert allowed & read[int(number)] or line in refused_lines, (
            seed,
            number,
            flag,
            mask,
            text,
        )
    return exact


@pytest.mark.skipif(
    not shutil.which("bash") or subprocess.run(["bash", "-c", ": ${A@a}"]).returncode,
    reason="needs bash 4.4",
)
@pytest.mark.parametrize(
    "seeds", [range(50), pytest.param(range(50, 2000), marks=pytest.mark.soak)]
)
def test_servers_get_what_bash_gives_them(seeds):
    assert sum(map(compare, seeds)) > len(seeds)
