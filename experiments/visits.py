"""Made-up hospital visits, whose outcome is known to follow from their columns."""

import numpy as np
import pandas as pd

WARDS = {"Surgery": 0.0, "Cardiology": 0.8, "Oncology": 1.1, "Maternity": -1.2, "General": -0.3}


def visits(rows: int, patients: int, seed: int) -> pd.DataFrame:
    """2% are readmitted. `stay` is a number to predict."""
    draws = np.random.default_rng(seed)
    who = np.r_[np.arange(patients), draws.integers(patients, size=rows - patients)]
    age, smokes = (
        draws.normal(58, 17, patients).clip(18, 99)[who],
        (draws.random(patients) < 0.2)[who],
    )
    ward = draws.choice(list(WARDS), rows, p=[0.25, 0.2, 0.1, 0.1, 0.35])
    glucose, pressure = draws.lognormal(4.7, 0.25, rows), draws.normal(128, 18, rows)
    earlier, day = draws.poisson(0.8, rows), draws.integers(1500, size=rows)
    risk = 0.05 * (age - 58) + 0.028 * (glucose - 113) + 0.6 * earlier + 0.7 * smokes
    risk += np.array([WARDS[name] for name in ward])
    chance = 1 / (1 + np.exp(5.62 - risk))
    return pd.DataFrame(
        {
            "patient": [f"P{seed}-{number:05}" for number in who],
            "admitted": (np.datetime64("2021-01-01") + day).astype(str),
            "age": age.round().astype(int),
            "ward": ward,
            "smoker": np.where(smokes, "yes", "no"),
            "glucose": np.where(draws.random(rows) < 0.05, np.nan, glucose.round(1)),
            "pressure": pressure.round().astype(int),
            "earlier visits": earlier,
            "cost": draws.lognormal(8, 0.9, rows).round(2),
            "stay": (6 + risk + draws.normal(0, 1, rows)).round(1),
            "readmitted": np.where(draws.random(rows) < chance, "yes", "no"),
        }
    )
