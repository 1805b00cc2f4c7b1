"""The results of a run, and the report that presents them: an HTML page with its figures, tables and claims."""

import base64
import io
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import jinja2
import pandas as pd
from matplotlib.figure import Figure

import divnorm
from divnorm.store.writing import write_atomically

_FORMULA_PREFIXES = tuple("=+-@\t\r")


@dataclass(frozen=True)
class Claim:
    """A statement that a study tests, with the measurement that decides whether it holds.

    Parameters
    ----------
    id : str
        A short name that identifies the claim in `claims.json`.
    claim : str
        The statement, as a full sentence.
    quantity : str
        What was measured, with its unit.
    measured : float
        The measured value. It is NaN if the quantity is undefined.
    low, high : float
        The claim holds if `measured` lies between these limits, both included. By default there is no limit.
    published : float, optional
        The value that the paper gives, if it gives one.

    Examples
    --------
    >>> import divnorm as dn
    >>> claim = dn.Claim("helps", "Adaptation raises accuracy.", "Gain in points", measured=12.5, low=10)
    >>> claim.holds, claim.criterion
    (True, 'Gain in points: at least 10')
    """

    id: str
    claim: str
    quantity: str
    measured: float
    low: float = -math.inf
    high: float = math.inf
    published: float | None = None

    @property
    def holds(self) -> bool:
        """This is true if the measurement lies within the limits. It is false for NaN and for infinity."""
        return bool(math.isfinite(self.measured) and self.low <= self.measured <= self.high)

    @property
    def criterion(self) -> str:
        """This is the measured quantity and its limits, in words."""
        if self.high == math.inf:
            return f"{self.quantity}: at least {self.low:g}"
        if self.low == -math.inf:
            return f"{self.quantity}: at most {self.high:g}"
        return f"{self.quantity}: from {self.low:g} to {self.high:g}"

    def to_dict(self) -> dict[str, str | float | bool | None]:
        """Return the claim's entry in `claims.json`, in which an undefined measurement is None."""
        return {
            "id": self.id,
            "claim": self.claim,
            "published": self.published,
            "measured": float(self.measured) if math.isfinite(self.measured) else None,
            "criterion": self.criterion,
            "holds": self.holds,
        }


class CaptionedFigure(NamedTuple):
    """A figure of a report, with its title and caption.

    Attributes
    ----------
    name : str
        The report saves the figure as `figures/<name>.png` and `figures/<name>.pdf`.
    title : str
        The heading above the figure.
    caption : str
        The text under the figure.
    figure : matplotlib.figure.Figure
        The figure itself. It shows as a picture in a notebook.

    Examples
    --------
    >>> import divnorm as dn
    >>> from matplotlib.figure import Figure
    >>> recovery = dn.CaptionedFigure("recovery", "Recovery", "The response recovers over ten frames.", Figure())
    >>> recovery.figure.savefig(f"{recovery.name}.png")
    >>> recovery.title
    'Recovery'
    """

    name: str
    title: str
    caption: str
    figure: Figure


@dataclass
class Findings:
    """The results of one study, which fill one section of a report.

    Parameters
    ----------
    title : str
        The section's heading.
    summary : str
        One paragraph that says what was done and why.
    method : dict of str to str
        The details of the method, each under a short label such as "Data".
    figures : list of CaptionedFigure
        The figures, each with a `name`, `title`, `caption` and matplotlib `figure`.
    tables : dict of str to pandas.DataFrame
        The measurements. Each table is saved as `tables/<name>.csv`.
    claims : list of Claim
        The statements that the study tested.
    remarks : dict of str to list of str
        Further paragraphs, under their headings.
    overview : pandas.DataFrame, optional
        A short table that is shown before the figures. It is not saved as a file.

    Examples
    --------
    >>> import divnorm as dn
    >>> (findings,) = dn.run_study("dynamics", "runs/dynamics")
    >>> [figure.name for figure in findings.figures]
    ['dynamics', 'dynamics-parameters']
    >>> float(findings.tables["dynamics"].query("k == 5 and sigma == 1").response.max())
    5.0
    """

    title: str
    summary: str
    method: dict[str, str]
    figures: list[CaptionedFigure] = field(default_factory=list)
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    claims: list[Claim] = field(default_factory=list)
    remarks: dict[str, list[str]] = field(default_factory=dict)
    overview: pd.DataFrame | None = None


def write_report(folder: Path, title: str, sections: Sequence[Findings]) -> None:
    """Write `figures/`, `tables/`, `claims.json` and `report.html` into a folder.

    The page embeds its pictures, so it can be sent on its own. It is written last, and so marks the run as finished.
    """
    pictures = {}
    for section in sections:
        for name, table in section.tables.items():
            write_atomically(folder / "tables" / f"{name}.csv", table.map(_escape_formula).to_csv(index=False))
        for name, _, _, figure in section.figures:
            pictures[name] = base64.b64encode(_save_figure(figure, folder / "figures", name)).decode()
    claims = [claim.to_dict() for section in sections for claim in section.claims]
    write_atomically(folder / "claims.json", json.dumps(claims, indent=2, ensure_ascii=False) + "\n")

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("divnorm.report", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    template = templates.get_template("report.html.jinja")
    page = template.render(title=title, sections=sections, pictures=pictures, version=divnorm.__version__)
    write_atomically(folder / "report.html", page)


def _save_figure(figure: Figure, folder: Path, name: str) -> bytes:
    """Save a figure as PNG and as PDF, without dates so that runs repeat exactly, and return the PNG's bytes."""
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=130, metadata={"Software": None})
    write_atomically(folder / f"{name}.png", png.getvalue())

    figure.set_layout_engine("none")  # Otherwise matplotlib would draw the figure once more to lay it out.
    pdf = io.BytesIO()
    figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    write_atomically(folder / f"{name}.pdf", pdf.getvalue())
    return png.getvalue()


def _escape_formula(cell: object) -> object:
    """Put an apostrophe before any text that a spreadsheet would run as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_PREFIXES) else cell
