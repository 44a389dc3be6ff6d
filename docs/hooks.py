"""MkDocs hooks: the site opens with the README, and links that work in the checkout work there too."""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).resolve().parents[1]
OUTSIDE = {
    "index.md": ROOT / "README.md",
    "contributing.md": ROOT / "CONTRIBUTING.md",
    "changelog.md": ROOT / "CHANGELOG.md",
}
RELATIVE_LINK = re.compile(r"\[([^\]]*)\]\(([\w./-]+)(#[\w-]*)?\)")


def on_files(files, config):
    for name, path in OUTSIDE.items():
        files.append(File.generated(config, name, abs_src_path=str(path)))


def on_page_markdown(markdown, page, files, **_):
    names = {Path(file.abs_src_path): file.src_uri for file in files if file.abs_src_path}

    def relink(link):
        """A link to a source file becomes its text. One to nothing stays, for MkDocs to report."""
        target = (Path(page.file.abs_src_path).parent / link[2]).resolve()
        if target in names:
            return f"[{link[1]}]({names[target]}{link[3] or ''})"
        return link[1] if target.exists() else link[0]

    return RELATIVE_LINK.sub(relink, markdown)
