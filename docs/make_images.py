"""Redraw the pictures in plots.md, each from the block of code above it."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
from PIL import Image

DOCS = Path(__file__).parent


def main() -> None:
    scope: dict = {}
    page = (DOCS / "plots.md").read_text(encoding="utf-8")
    for code, path in re.findall(r"```python\n(.*?)```\s+!\[.*?\]\((.*?)\)", page, re.DOTALL):
        exec(code, scope)
        plt.savefig(DOCS / path, dpi=100)
        plt.close("all")
        # A palette makes the file a third of the size.
        Image.open(DOCS / path).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE).save(
            DOCS / path, optimize=True
        )


if __name__ == "__main__":
    main()
