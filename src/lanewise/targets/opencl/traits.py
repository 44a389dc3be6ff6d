"""What planners know of OpenCL devices."""

from lanewise.core.traits import Traits

PORTABLE = Traits(
    name="portable",
    kind="gpu",
    lanes=16,
    vector_bytes=16,
    registers=128,
    group_threads=256,
    local_bytes=24 << 10,
    processors=8,
    cache_bytes=1 << 20,
    argument_bytes=496,
    has_shuffles=False,
)
