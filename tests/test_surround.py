"""The surround study, and the recordings that it reads."""

import json

import pandas as pd
import pytest

import divnorm as dn
from divnorm.cli import main
from divnorm.data.recordings import read_cells
from divnorm.studies.surround.measurements import likelihood_table
from divnorm.studies.surround.study import FolderFits, SurroundOptions

CELLS = """dataset,condition,x_name,x,y
=cell $\\bad$ <b>,disk,diameter_deg,0.5,10.5
=cell $\\bad$ <b>,disk,diameter_deg,1,20
=cell $\\bad$ <b>,disk,diameter_deg,4,12.25
other,centre_only,orientation_deg,0,30
other,annulus,orientation_deg,-90,27
other,annulus,orientation_deg,0,12
"""


def cells_from(text, folder):
    (folder / "cells.csv").write_bytes(text.encode())
    return read_cells(folder / "cells.csv")


@pytest.mark.parametrize(
    "text",
    [
        CELLS.replace(",", ";").replace(".", ","),
        CELLS.replace(",", "\t"),
        "\ufeff" + CELLS.replace("\n", "\r\n"),
        "V1 cells, 2002\n\n" + CELLS.replace("\n", "\n,,,,\n\n"),
        CELLS.replace("dataset,condition,x_name,x,y", "Dataset, CONDITION ,X name,X,Y").replace("diameter", "Diameter"),
        CELLS + "other,annulus,orientation_deg,45,\nOther,Annulus,orientation_deg,0,12\n",
    ],
)
def test_recordings_as_people_save_them_give_the_same_curves(text, tmp_path):
    cells = cells_from(text, tmp_path)
    pd.testing.assert_frame_equal(cells, cells_from(CELLS, tmp_path))
    assert cells.y.tolist() == [10.5, 20, 12.25, 27, 12, 30]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CELLS.replace(",20", ',"1,200"'), "y on line 3"),
        (CELLS.replace("10.5", "10,5"), "Line 2 .* 6 fields"),
        (CELLS.replace("diameter_deg", "radius"), "x_name on line 2"),
        (CELLS.replace(",y", ",rate"), "no header"),
        (CELLS.partition("\n")[0], "no rows"),
    ],
)
def test_ambiguous_recordings_are_refused(text, message, tmp_path):
    with pytest.raises(dn.errors.DataError, match=message):
        cells_from(text, tmp_path)


def test_the_shipped_fits_meet_their_claims_and_names_stay_text(tmp_path):
    cells_from(CELLS, tmp_path)
    run = tmp_path / "run"
    assert main(["run", "surround", "--recordings", str(tmp_path / "cells.csv"), "--out", str(run)]) == 0
    assert [claim["holds"] for claim in json.loads((run / "claims.json").read_bytes())] == [True] * 5
    ratios = pd.read_csv(run / "tables" / "centre-sizes.csv").set_index(["cell", "diameter"]).parallel_over_orthogonal
    assert ratios[0].lt(0.8).loc[lambda tuned: tuned].index.tolist() == [10, 11, 12]
    assert ratios[0].loc[6:9].min() > 1.5
    assert ratios[45].min() > 0.95
    assert "<b>" not in (run / "report.html").read_text(encoding="utf-8")
    assert pd.read_csv(run / "tables" / "recorded-cells.csv").dataset[0] == "'=cell $\\bad$ <b>"


def test_own_images_are_split_fitted_once_and_tested(tmp_path, monkeypatch):
    camera = next(file for file in dn.stimuli.sample_photographs() if file.name == "camera.png").read_bytes()
    for number in range(10):
        (tmp_path / f"{number}.png").write_bytes(camera)
    fits = FolderFits(tmp_path, SurroundOptions(quick=True))
    vars(fits).update(patches=2000, held_out_patches=200, steps=20)
    assert [file.stem for file in fits.splits["test"]] == ["0", "5"]
    assert not set(fits.splits["test"]) & set(fits.splits["train"])
    with dn.reference_loop():  # So few steps do not repay compiling.
        fits.fit_or_load(tmp_path)
    monkeypatch.delattr("divnorm.studies.surround.study.fit_images")
    table = likelihood_table(fits.fit_or_load(tmp_path), fits.held_out(), 0).set_index("model")
    assert table.over_mgsm.tolist() == pytest.approx((table.nats - table.nats["mgsm"]).tolist(), abs=1e-4)
    assert table.nats.between(50, 300).all()
