"""Readers for every data format.

A reader first splits its input into records, and then parses each record by itself, following a
manifest. Anything that depends on the whole data set goes through `statistics.Statistics`, so that
a private run can add noise to it.
"""
