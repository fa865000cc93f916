"""Using finished runs: loading, predicting, scoring, comparing and exporting."""
