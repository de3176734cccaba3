"""`make docs` and `make test-manual` run every notebook. This also looks at what the first one shows."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

FIRST = Path(__file__).parents[1] / "notebooks" / "1-first-look.ipynb"


@pytest.mark.slow
def test_the_first_runs_and_shows_plots_and_tables(tmp_path):
    notebook = nbformat.read(FIRST, as_version=4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    shown = {kind for cell in notebook.cells for output in cell.get("outputs", []) for kind in output.get("data", {})}
    assert {"image/png", "text/html"} <= shown
