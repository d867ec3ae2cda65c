"""The mathematics, in NumPy and SciPy, on arrays that are in memory.

Shapes use these letters: n rows (samples), p features, m responses, d = p + m columns of [X Y],
and A components. Where a formula has A as a matrix, it is the centred, weighted [X Y].
A tile is a run of rows that is processed at once, and a panel is a run of a tile's columns.
"Prepared" data has been centred and scaled, as `scaling.Scaling` describes.

SciPy's submodules are reached as `scipy.linalg` and the like, which imports each on first use.
Scoring new samples therefore starts without them.

The speed-ups quoted in comments are CPU times on one thread of an AMD EPYC with OpenBLAS, against
the plain NumPy form, for float32 data.
"""
