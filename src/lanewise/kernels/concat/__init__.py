"""Concat and split in one launch. These are fast paths: where they decline, each piece is a copy of its own.

The array that is made or cut up is the *whole*. Narrow *pieces* need these kernels, since a piece that is moved alone
touches only a part of each sector or cache line of the whole.
"""
