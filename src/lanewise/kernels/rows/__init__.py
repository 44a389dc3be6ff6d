"""Maps with reductions over groups: row statistics, and the largest magnitudes that quantisation scales by.

A group of threads holds a tile of rows and columns, reduces within it, and goes on with the formula, so that the
inputs are read once. Where a group of elements is larger than a tile, the threads walk its tiles twice; where it is
too large for one group of threads, they `relay` it among them, or an earlier launch reduces it in parts.

On the host, `planner` cuts a `problem` into pieces of `work`, and `launch` gives each its `tiling`, `accesses` and
`spec`. The `kernel` evaluates the formula's `steps` on a `tile`, with a `reduction` where one is due. It makes `scales`
by `recipes`, stores them in `tables`, and hands the elements' `codes` to `writing`, which may `stage` them and leave
`seams`.
"""
