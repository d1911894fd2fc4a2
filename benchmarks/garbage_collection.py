"""Measure the CPU time that the command line's garbage collector settings save, during imports and at exit.

Usage: python -m benchmarks.garbage_collection
"""

import itertools
import json
import resource
import subprocess
import sys

from metaphor.runtime.garbage_collection import GC_THRESHOLD

_IMPORTS = {
    "without Torch": "metaphor.api, matplotlib.figure",
    "with Torch": "metaphor.api, matplotlib.figure, transformers.models.llama.modeling_llama",
}
_SCRIPT = """
import gc, time
timestamps = []
gc.callbacks.append(lambda phase, info: timestamps.append(time.process_time()))
gc.set_threshold({threshold} or gc.get_threshold()[0])
import {modules}
gc.callbacks.clear()
if {freeze}:
    gc.freeze()
print([time.process_time(), sum(timestamps[1::2]) - sum(timestamps[::2])])
"""


def get_child_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    settings = [(None, False), (GC_THRESHOLD, False), (GC_THRESHOLD, True)]
    for (label, modules), (threshold, freeze) in itertools.product(_IMPORTS.items(), settings):
        script = _SCRIPT.format(modules=modules, threshold=threshold, freeze=freeze)
        start_seconds = get_child_cpu_seconds()
        result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
        import_seconds, collection_seconds = json.loads(result.stdout)
        exit_seconds = get_child_cpu_seconds() - start_seconds - import_seconds
        print(
            f"{label}, {threshold=}, {freeze=}: imports {import_seconds:.2f} s (collector {collection_seconds:.2f} s), "
            f"exit {exit_seconds:.2f} s, {len(result.stderr.splitlines())} lines on stderr",
            flush=True,
        )


if __name__ == "__main__":
    main()
