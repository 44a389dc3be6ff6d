"""Print the fitted coefficients that `lanewise.ir.maths` holds. Needs mpmath: `python tools/fit_polynomials.py`."""

import mpmath
import numpy as np

mpmath.mp.dps = 50


def minimax(points, values, allowed, powers):
    """Coefficients that make the worst `error / allowed` least, by Lawson's reweighting, and that ratio."""
    scales = np.abs(points).max() ** np.array(powers, float)
    basis = points[:, None] ** np.array(powers) / scales / allowed[:, None]
    weights = np.ones_like(points)
    for _ in range(500):
        roots = np.sqrt(weights)
        solution = np.linalg.lstsq(basis * roots[:, None], values / allowed * roots, rcond=None)[0]
        errors = np.abs(basis @ solution - values / allowed)
        weights *= errors + 1e-12
        weights /= weights.sum()
    return [float(f"{coefficient:.9g}") for coefficient in solution / scales], errors.max()


def chebyshev(function, low, high, terms):
    """The coefficients of Chebyshev's approximation, and its worst error."""
    coefficients, error = mpmath.chebyfit(function, [low, high], terms, error=True)
    return [float(coefficient) for coefficient in reversed(coefficients)], float(error)


def power_of_two():
    points = np.linspace(-0.5, 0.5, 2001)
    return minimax(points, np.exp2(points) - 1, np.exp2(points) * 1e-7, range(1, 6))


def log_normal_tail(degree=9):
    """log2(P(Z > t)) + 1. The bulk is fitted tightly; the far tail well enough for a 16-bit result."""
    points = np.linspace(0, 13.25, 4001)
    tails = np.array([float(mpmath.ncdf(-point)) for point in points])
    allowed = np.clip(1e-7 / tails / np.maximum(points, 1), 0, 2e-3)
    return minimax(points, np.log2(tails) + 1, allowed, range(1, degree + 1))


def scaled_complement(terms):
    """(1 + 2 z) exp(z^2) erfc(z) in powers of u = (z - 3) / (z + 3), for z up to 28."""

    def function(u):
        z = 3 * (1 + u) / (1 - u)
        return (1 + 2 * z) * mpmath.exp(z * z) * mpmath.erfc(z)

    return chebyshev(function, -1, mpmath.mpf(25) / 31, terms)


def odd_series_tail(function, largest_square, terms):
    """(f(x) - x) / x^3 in powers of x^2."""

    def tail(square):
        x = mpmath.sqrt(max(square, mpmath.mpf(10) ** -20))
        return (function(x) - x) / x**3

    return chebyshev(tail, 0, largest_square, terms)


def inverse_erf_tail(centre, pole, largest, terms):
    """(erfinv(x) / x - sqrt(pi) / 2) / w in powers of (w - centre) / (w + pole), for w = -log2(1 - x^2)."""

    def function(u):
        w = max((centre + pole * u) / (1 - u), mpmath.mpf(10) ** -25)
        x = mpmath.sqrt(-mpmath.expm1(-w * mpmath.ln2))
        return (mpmath.erfinv(x) / x - mpmath.sqrt(mpmath.pi) / 2) / w

    return chebyshev(function, mpmath.mpf(-centre) / pole, mpmath.mpf(largest - centre) / (largest + pole), terms)


def turns_per_radian(bits=1216):
    with mpmath.workprec(bits + 64):
        return f"{int(2**bits / (2 * mpmath.pi)):x}"


if __name__ == "__main__":
    print("turns per radian", turns_per_radian())
    print("power of two", *power_of_two())
    print("log of the normal tail", *log_normal_tail())
    print("scaled complement, f32", *scaled_complement(11))
    print("scaled complement, f64", *scaled_complement(23))
    print("arcsine, f32", *odd_series_tail(mpmath.asin, 0.25, 5))
    print("arcsine, f64", *odd_series_tail(mpmath.asin, 0.25, 13))
    print("arctangent, f32", *odd_series_tail(mpmath.atan, 1, 9))
    print("arctangent, f64", *odd_series_tail(mpmath.atan, 1, 20))
    print("inverse error function, f32", *inverse_erf_tail(6, 16, 23, 12))
    print("inverse error function, f64", *inverse_erf_tail(10, 16, 52, 36))
