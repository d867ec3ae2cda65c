"""Make latent_stream/report/coastlines.npz from Natural Earth's coastlines at 1:50 million.

Those are in the public domain, at naturalearthdata.com. With `pip install pyshp`:

    python tools/make_coastlines.py ne_50m_coastline.shp

Points are rounded to a hundredth of a degree, about a kilometre. Each is stored as its step from
the one before, which compresses well.
"""

import sys
from pathlib import Path

import numpy as np
import shapefile

TARGET = Path(__file__).parents[1] / "latent_stream" / "report" / "coastlines.npz"

if __name__ == "__main__":
    with shapefile.Reader(sys.argv[1]) as reader:
        shapes = reader.shapes()
    lines = [line for s in shapes for line in np.split(np.array(s.points), list(s.parts)[1:])]
    hundredths = np.rint(100 * np.vstack(lines)).astype(np.int32)
    steps = np.diff(hundredths, axis=0, prepend=0).astype(np.int32)
    np.savez_compressed(
        TARGET,
        steps=np.ascontiguousarray(steps.T),
        lengths=[len(line) for line in lines],
        source="Made with Natural Earth: ne_50m_coastline, public domain",
    )
