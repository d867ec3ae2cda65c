"""Probabilistic PCA of data with gaps, which is the model behind `missing = "impute"`.

Each standardised row is x = Wz + ε, with scores z ~ N(0, I) and independent noise ε (Tipping and
Bishop 1999). In the shapes, n counts rows, p columns, and k is the rank of W.
"""
