"""How a fit with `missing = "impute"` deals with scattered gaps.

A solver first reads the data as if it were complete, so complete data pays nothing. If it finds
gaps, it raises `GapsFound`. The planner then adds a `Fill` step, and the fit starts again:
`learning` fits that step, and `first_pass` lets the solver keep what it has already read.
"""
