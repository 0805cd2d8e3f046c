"""The flaxtune worker of untuned.py's warm calls: `python python_calls.py RUN MODEL EXAMPLE...`."""

import functools
import sys

from workers import serve_workloads

import flaxtune as ft

run_directory, model, *examples = sys.argv[1:]
run = ft.load(run_directory)
calls = {
    str(count): functools.partial(run.predict, examples[:count]) for count in range(1, len(examples) + 1)
}
calls |= {
    "run.outputs": lambda: run.outputs(examples),
    "run.embed": lambda: run.embed(examples),
    "run.model": lambda: ft.load(run_directory).model,
    "load_pretrained": lambda: ft.load_pretrained(model),
}
serve_workloads(None, {name: lambda call=call: call() is not None for name, call in calls.items()})
