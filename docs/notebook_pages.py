"""A MkDocs hook that makes a page of each notebook, with its outputs if `make docs` has run it."""

import base64
import re
from pathlib import Path

import nbformat
from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
RUN = ROOT / "build" / "notebooks"


def shown(output, add_image):
    """One output as Markdown. Progress bars and logs are left out."""
    data = output.get("data", {})
    if "image/png" in data:
        return f"![The plot of the cell above]({add_image(base64.b64decode(data['image/png']))})"
    if "application/vnd.jupyter.widget-view+json" in data or output.get("name") == "stderr":
        return ""
    if html := data.get("text/html"):
        html = re.sub(r"<style.*?</style>", "", html, flags=re.DOTALL)
        return f"<div>{re.sub(r'<table[^>]*>', '<table>', html)}</div>"  # the theme styles only plain tables
    text = data.get("text/plain") or output.get("text", "")
    return f"```text\n{text.rstrip()}\n```" if text.strip() else ""


def add_page(path, files, config):
    def add_image(content):
        name = f"{path.stem}-{len(files)}.png"
        files.append(File.generated(config, f"notebooks/{name}", content=content))
        return name

    paragraphs = []
    for cell in nbformat.read(path, as_version=4).cells:
        if cell.cell_type == "code":
            paragraphs += [f"```python\n{cell.source}\n```", *(shown(x, add_image) for x in cell.outputs)]
        else:
            paragraphs.append(cell.source)
    files.append(File.generated(config, f"notebooks/{path.stem}.md", content="\n\n".join(paragraphs)))


def on_files(files, config):
    for path in sorted((ROOT / "notebooks").glob("*.ipynb")):
        add_page(RUN / path.name if (RUN / path.name).exists() else path, files, config)
    return files
