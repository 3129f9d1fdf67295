"""Build the book's site in _site/ with Quarto, from the outputs that the notebooks store. Nothing is run.

python tools/build_site.py
"""

import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import nbformat
import yaml
from check_book import cells, exported_module, notebooks

DIRECTIVE = re.compile(r"^#\s*\|\s*(exports|default_exp\b.*)\n?", re.MULTILINE)
LINK = re.compile(r"\[([^]]+)\]\(([\w/.-]+)\)")


def chapter_page(notebook: Path) -> nbformat.NotebookNode:
    """A notebook without nbdev's directives. Each exported cell is headed by the file that it goes to."""
    page = nbformat.read(notebook, as_version=4)
    heading = f"#| classes: exported\n#| filename: {(exported_module(notebook) or '').replace('.', '/')}.py\n"
    for cell in page.cells:
        if cell.cell_type == "code":
            cell.source = DIRECTIVE.sub(lambda found: heading if found[1] == "exports" else "", cell.source)
    page.cells = [cell for cell in page.cells if cell.source.strip()]
    return page


def sidebar(root: Path) -> list[dict[str, Any]]:
    """The index's parts with their chapters, and then the README's manual."""
    parts: list[dict[str, Any]] = []
    index = "\n".join(cells(root / "nbs/index.ipynb", "markdown"))
    for part, text, target in re.findall(rf"^\| (?:\*\*(.+?)\*\* )?\| {LINK.pattern} \|", index, re.MULTILINE):
        if part:
            parts.append({"section": part, "contents": []})
        parts[-1]["contents"].append({"text": text, "href": f"nbs/{target}"})
    manual = LINK.findall((root / "README.md").read_text(encoding="utf-8").partition("## Manual")[2])
    pages = [{"href": target} for _, target in manual if target.endswith(".md")]
    front = [{"text": "About", "href": "index.md"}, {"text": "How to read it", "href": "nbs/index.ipynb"}]
    return [*front, *parts, {"section": "Manual", "contents": pages}]


def lay_out(root: Path, folder: Path) -> None:
    """Write Quarto's project. It has the repository's layout, so that a link means the same in both."""
    shutil.copytree(root / "site", folder)
    shutil.copytree(root / "docs", folder / "docs")
    shutil.copy(root / "README.md", folder / "index.md")
    shutil.copy(root / "LICENSE", folder)
    (folder / "nbs").mkdir()
    for notebook in notebooks(root):
        nbformat.write(chapter_page(notebook), folder / "nbs" / notebook.name)
    settings = yaml.safe_load((folder / "_quarto.yml").read_bytes())
    settings["website"]["sidebar"] = {"style": "docked", "collapse-level": 1, "contents": sidebar(root)}
    (folder / "_quarto.yml").write_text(yaml.safe_dump(settings, sort_keys=False), encoding="utf-8")


def main(root: Path) -> None:
    if not shutil.which("quarto"):
        sys.exit("The site is built with Quarto. Install it from https://quarto.org, or from conda-forge.")
    project, site = root / "_proc", root / "_site"
    shutil.rmtree(project, ignore_errors=True)
    lay_out(root, project)
    subprocess.run(["quarto", "render", str(project)], check=True)
    shutil.rmtree(site, ignore_errors=True)
    (project / "_site").rename(site)
    print("Open _site/index.html. Its search needs a server: python -m http.server -b 127.0.0.1 -d _site")


if __name__ == "__main__":
    main(Path(__file__).resolve().parent.parent)
