"""MkDocs hooks that bring into the site whatever the manual links to outside docs/.

The pages keep plain relative links, such as ../results/README.md, so they work in a checkout too.
"""

import os
import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
OUTSIDE = "repository"  # the site's folder for those files
LINK_TARGET = re.compile(r"(?<=\]\()[^)#:\s]+(?=[)#])")


def on_files(files: Any, config: Any) -> Any:
    """Follows each page's links, adds the files that they reach, and points the links at those."""
    pages = [(file, DOCS / file.src_uri) for file in files.documentation_pages()]
    while pages:
        page, source = pages.pop()
        folder = source if source.is_dir() else source.parent
        new_links = {}
        for link in LINK_TARGET.findall(page.content_string):
            target = (folder / link).resolve()
            if not (target.exists() and target.is_relative_to(ROOT)):
                continue  # MkDocs reports it
            address = _address_of(target)
            new_links[link] = os.path.relpath(address, Path(page.src_uri).parent)
            if files.get_file_from_path(address) is None:
                file = File.generated(config, address, content=_contents_of(target))
                files.append(file)
                if file.is_documentation_page():
                    pages.append((file, target))
        page.content_string = _with_links(page.content_string, new_links)
    return files


def _address_of(path: Path) -> str:
    if path.is_relative_to(DOCS):
        return str(path.relative_to(DOCS))
    if path.is_dir():
        path /= "files.md"
    return f"{OUTSIDE}/{path.relative_to(ROOT)}"


def _contents_of(path: Path) -> str | bytes:
    """Reads a file, or lists a folder as a page."""
    if path.is_file():
        return path.read_bytes()
    names = sorted(child.name for child in path.iterdir() if not child.name.startswith((".", "_")))
    return f"# {path.relative_to(ROOT)}\n\n" + "".join(f"- [{name}]({name})\n" for name in names)


def _with_links(text: str, new_links: dict[str, str]) -> str:
    return LINK_TARGET.sub(lambda link: new_links.get(link[0], link[0]), text)
