"""What a run leaves for its reader: a page, figures, tables and claims."""

import base64
import io
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import pandas as pd
from matplotlib.figure import Figure

import divnorm
from divnorm.report.claims import Claim
from divnorm.store.files import write_atomically


class CaptionedFigure(NamedTuple):
    """A figure with its words."""

    name: str
    title: str
    caption: str
    figure: Figure


@dataclass
class Findings:
    """The results of one study."""

    title: str
    summary: str
    method: dict[str, str]
    plates: list[CaptionedFigure] = field(default_factory=list)
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    claims: list[Claim] = field(default_factory=list)
    remarks: dict[str, list[str]] = field(default_factory=dict)
    """Paragraphs under their headings."""
    overview: pd.DataFrame | None = None
    """A short table to show first. It is not saved."""


def _inert(cell: Any) -> Any:
    """A cell that a spreadsheet will not take for a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell


def write_report(folder: Path, title: str, studies: list[Findings]) -> None:
    """Write `figures/`, `tables/` and `claims.json`, and last `report.html`, which needs no other file."""
    pictures = {}
    for study in studies:
        for name, table in study.tables.items():
            write_atomically(folder / "tables" / f"{name}.csv", table.map(_inert).to_csv(index=False))
        for plate in study.plates:
            png, pdf = io.BytesIO(), io.BytesIO()
            plate.figure.savefig(png, format="png", dpi=130, metadata={"Software": None})
            plate.figure.set_layout_engine("none")  # or it would be drawn and laid out once more
            plate.figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
            write_atomically(folder / "figures" / f"{plate.name}.png", png.getvalue())
            write_atomically(folder / "figures" / f"{plate.name}.pdf", pdf.getvalue())
            pictures[plate.name] = base64.b64encode(png.getvalue()).decode()
    claims = [claim.record() for study in studies for claim in study.claims]
    write_atomically(folder / "claims.json", json.dumps(claims, indent=2, ensure_ascii=False) + "\n")

    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("divnorm.report", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    page = pages.get_template("report.html.jinja")
    content = page.render(title=title, studies=studies, pictures=pictures, version=divnorm.__version__)
    write_atomically(folder / "report.html", content)
