"""The sort family on a CPU: HotSort's networks on SIMD lanes finish the pieces that vector partitions cut."""
