"""Standard errors by the bootstrap, and p-values by permutation, for a fit of any solver.

`subspace.py` reduces the rows to a few hundred columns, and `dependence.py` finds which of them
must be resampled together. `bootstrap.py` and `permutation.py` refit the reduced rows, and
`loadings.py` takes the bootstrap's loadings back to the features, batch by batch as
`standard_errors.py` arranges. `jobs/significance.py` calls these in order.
"""
