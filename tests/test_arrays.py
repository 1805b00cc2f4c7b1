import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr

from divnorm.devices import as_tensor

VALUES = [0.1, 0.2, 0.3]


@pytest.mark.parametrize(
    "given",
    [
        VALUES,
        np.array(VALUES[::-1])[::-1],
        np.array(VALUES, dtype=">f8"),
        np.frombuffer(np.array(VALUES).tobytes()),
        np.array([(1, value) for value in VALUES], dtype="i1, f8")["f1"],
        pd.Series(VALUES, index=[2, 1, 0]),
        xr.DataArray(VALUES),
        [torch.tensor(0.1, dtype=torch.float64), 0.2, 0.3],
    ],
)
def test_every_array_like_gives_the_same_tensor(given):
    assert as_tensor(given).tolist() == VALUES


def test_a_tensor_keeps_its_gradient():
    values = torch.ones(2, requires_grad=True)
    as_tensor([values[0], 2 * values[1]], torch.float64).sum().backward()
    assert values.grad.tolist() == [1, 2]


def test_text_and_hidden_values_are_refused():
    with pytest.raises(TypeError, match="Expected numbers"):
        as_tensor(["1"])
    with pytest.raises(ValueError, match="masked"):
        as_tensor(np.ma.array([1.0, 2.0], mask=[False, True]))
