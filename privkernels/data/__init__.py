"""Readers. They frame records and parse each by a manifest, and ask nothing of a whole data set but
through `statistics.Statistics`."""
