import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

from privkernels.data.ids import number_units, units_of
from privkernels.data.statistics import NOBODY
from privkernels.data.tables.cells import Cells


def test_ids_that_name_nobody():
    missing = ["NA", ".", " N/A", "null", "", " ", "?", "#REF!", "Unknown", "***", ".a", -1, -999.0]
    missing += [None, float("nan"), np.float32("nan"), pd.NA, pd.NaT, torch.tensor(float("nan"))]
    assert number_units(missing).tolist() == [NOBODY] * len(missing)
    assert sorted(number_units([0, 9, -2, "Nadia", "a", "李"])) == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    "ids", [["Ann", " ann ", "ANN"], [7, "007", 7.0, np.float64(7), torch.tensor(7), "7.00"]]
)
def test_spellings_of_one_id(ids):
    assert number_units(ids).tolist() == [0] * len(ids)


def test_a_gap_that_turns_long_ids_into_floats_changes_no_unit():
    whole, floats = (Cells(pa.array([12345678901, None], t)) for t in (pa.int64(), pa.float64()))
    np.testing.assert_equal(units_of(whole), units_of(floats))
