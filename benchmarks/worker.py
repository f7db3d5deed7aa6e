"""One runner on one workload, in a process of its own. It takes seconds to measure on stdin, and replies in JSON."""

import json
import os
import sys
from pathlib import Path

import numpy as np

from benchmarks.catalogue import find_case
from benchmarks.memory import peak_bytes
from benchmarks.runners import RUNNERS
from benchmarks.training import TrainingCase
from benchmarks.workloads import largest_error
from graphweld.explain.timing import time_calls


def serve(runner: str, workload: str, threads: str, dumps: str, folder: str, target: str) -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever a library prints must not be taken for a reply
    case = find_case(workload, Path(dumps), Path(folder), target or None)
    is_step = isinstance(case, TrainingCase)
    call, facts = case.start(runner, int(threads)) if is_step else RUNNERS[runner].start(case, int(threads))
    answer = [np.asarray(output) for output in call()]
    print(json.dumps([facts, peak_bytes()]), file=replies)
    expected, error = (
        ("dump_answer", case.workload.error) if runner == "graphweld" else ("module_answer", largest_error)
    )
    print(json.dumps(error(answer, list(case.arrays(expected).values()))), file=replies)
    for seconds in sys.stdin:
        print(json.dumps(time_calls(call, float(seconds))), file=replies)


if __name__ == "__main__":
    serve(*sys.argv[1:])
