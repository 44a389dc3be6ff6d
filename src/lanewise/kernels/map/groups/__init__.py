"""Maps with reductions over groups: row statistics, and the largest magnitudes that quantisation scales by.

A group of threads holds a tile of rows and columns, reduces within it, and goes on with the formula, so that the
inputs are read once. Where a group of elements is larger than a tile, the threads walk its tiles twice; where it is
too large for one group of threads, an earlier launch reduces it in parts.
"""
