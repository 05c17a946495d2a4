"""Replayed against measured span on every real trace, and real runs predicted from one another."""

import itertools
import warnings
from collections.abc import Iterator

import hta_replay as hr
from benchmarks.harness import print_table, shared

COLLECTIONS = ("hta", "tracelens", "gloo")
NOT_KINETO_JSON = ("odd_ascend_npu", "odd_tar_bundle")


def span_errors() -> Iterator[list[str]]:
    traces = shared("traces")
    folders = [
        f for parent in ("", *COLLECTIONS) for f in (traces / parent).iterdir() if f.is_dir()
    ]
    errors = []
    for folder in folders:
        if folder.name not in COLLECTIONS + NOT_KINETO_JSON:
            trace = hr.load(folder)
            ratio = hr.breakdown(hr.replay(trace))["span_us"] / hr.breakdown(trace)["span_us"]
            errors += (100 * (ratio - 1).abs()).tolist()
    yield [
        str(len(folders) - len(COLLECTIONS + NOT_KINETO_JSON)),
        str(len(errors)),
        f"{max(errors):.4f}%",
    ]


def step_ms(trace: hr.Trace) -> float:
    return hr.iteration_times(trace)["duration_us"].median() / 1000


def bandwidth_predictions() -> Iterator[list[str]]:
    for ranks, speeds in {2: (100, 300, 1000), 4: (100, 300)}.items():
        runs = {
            mbit: hr.load(shared(f"traces/gloo/mlp_{ranks}ranks_{mbit}mbit")) for mbit in speeds
        }
        for recorded, asked in itertools.permutations(speeds, 2):
            predicted = step_ms(hr.replay(runs[recorded], bandwidth=asked / recorded))
            real = step_ms(runs[asked])
            figures = f"{predicted:.1f} ms", f"{real:.1f} ms", f"{predicted / real - 1:+.1%}"
            yield [str(ranks), f"{recorded} to {asked}", *figures]


def main() -> None:
    warnings.simplefilter("ignore", hr.TraceWarning)
    print_table(["real jobs", "ranks", "worst span error"], span_errors())
    print_table(
        ["ranks", "Mbit/s", "predicted step", "real step", "error"], bandwidth_predictions()
    )


if __name__ == "__main__":
    main()
