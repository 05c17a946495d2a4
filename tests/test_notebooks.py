from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"


def run(name):
    """The notebook's variables are out of reach, so these are the outputs of its cells."""
    notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4)
    NotebookClient(notebook, timeout=600).execute(cwd=NOTEBOOKS)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    # A `_repr_html_` that raises leaves an error among them, and the cell still succeeds.
    assert "error" not in [output.output_type for output in outputs]
    return [output.get("data") or {"text/plain": output.text} for output in outputs]


@pytest.mark.parametrize("path", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.stem)
def test_notebooks_are_stored_without_outputs(path):
    assert not any(cell.get("outputs") for cell in nbformat.read(path, as_version=4).cells)


def test_gpu_hours_and_iteration_times():
    outputs = run("gpu_hours_and_iteration_times")
    assert sum("image/png" in output for output in outputs) == 2
    # 4 GPUs for 500,000 steps of 41.6 ms
    assert any("23.1 GPU hours" in output["text/plain"] for output in outputs)


def test_what_if_study():
    outputs = run("what_if_study")
    assert "Rank 2 is a straggler" in outputs[0]["text/html"]
    errors_pct = [float(row.split()[-1]) for row in outputs[-1]["text/plain"].splitlines()[1:]]
    assert len(errors_pct) == 2 and max(map(abs, errors_pct)) < 5
