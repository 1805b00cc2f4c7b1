"""Run the code of the pages that draw their own pictures, and save those in docs/figures/."""

import contextlib
import re
import shutil
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).resolve().parent

for page in sorted([*DOCS.glob("tutorials/*.md"), *DOCS.glob("background/*.md")]):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        exec("\n".join(blocks), {"__name__": "example"})
        for picture in Path().glob("*.png"):
            shutil.copyfile(picture, DOCS / "figures" / picture.name)
    plt.close("all")
