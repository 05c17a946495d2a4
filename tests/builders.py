"""Kineto events and trace files for tests. Times are microseconds, as in the files.

Further keywords become the event's arguments; pass `**{"Input Dims": ...}` for names with spaces.
Start times above 0, since a start of 0 can mean "not timed".
"""

import json

import hta_replay as hr

HOST_PID = 100


def event(cat, name, ts, dur, *, pid=HOST_PID, tid=1, **args):
    fields = {"ph": "X", "cat": cat, "name": name, "pid": pid, "tid": tid}
    return fields | {"ts": ts, "dur": dur, "args": args}


def operator(name, ts, dur, **more):
    return event("cpu_op", name, ts, dur, **more)


def annotation(name, ts, dur, **more):
    return event("user_annotation", name, ts, dur, **more)


def step(number, ts, dur, **more):
    return annotation(f"ProfilerStep#{number}", ts, dur, **more)


def call(name, ts, dur, correlation, **more):
    return event("cuda_runtime", name, ts, dur, correlation=correlation, **more)


def launch(ts, dur, correlation, **more):
    return call("cudaLaunchKernel", ts, dur, correlation, **more)


def kernel(name, ts, dur, *, stream=7, device=0, cat="kernel", **args):
    return event(cat, name, ts, dur, pid=device, tid=stream, device=device, stream=stream, **args)


def memcpy(ts, dur, **more):
    return kernel("Memcpy HtoD (Pinned -> Device)", ts, dur, cat="gpu_memcpy", **more)


def trace_text(events, *, rank=0, world_size=1, **top_level):
    """`rank=None` leaves `distributedInfo` out. Further keywords become top-level keys."""
    known = {} if rank is None else {"distributedInfo": {"rank": rank, "world_size": world_size}}
    return json.dumps({"schemaVersion": 1, **known, **top_level, "traceEvents": events}, indent=1)


def write_trace(path, events, **header):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(trace_text(events, **header))
    return path


def load_ranks(folder, *ranks, **options):
    """Write each list of events as one rank of a job, and load them with `options`."""
    paths = [
        write_trace(folder / f"rank{rank}.json", events, rank=rank, world_size=len(ranks))
        for rank, events in enumerate(ranks)
    ]
    return hr.load(paths, **options)
