"""Numbers as R prints them: those that stand in one column share a notation."""

import math
import re
import sys
from collections.abc import Iterable

# A p-value below the spacing of doubles near 1 is shown as a bound.
SMALLEST_P = sys.float_info.epsilon
# Smaller p-values are formatted apart, so that they do not lengthen the others.
SMALLEST_PLAIN_P = 1e-4
STARS = ((0.001, "***"), (0.01, "**"), (0.05, "*"), (0.1, "."))
LEGEND = "Signif. codes:  0 '***' 0.001 '**' 0.01 '*' 0.05 '.' 0.1 ' ' 1"
NUMBER = re.compile(r"([(\[<]?(?:[-+\d.,e ]|Inf|NA)*(?:\d|Inf|NA))(\*+|[)\]]?)")
"""A printed number or interval, and the stars or the bracket that hang after its last digit."""


def format_column(values: Iterable[float], digits: int = 7, min_decimals: int = 0) -> list[str]:
    """Format numbers alike, so that each shows `digits` significant digits or is exact.

    The notation is scientific only where that is shorter. Nothing is padded.

    Examples
    --------
    >>> format_column([1691.123, 12.5, float("nan")], digits=5)
    ['1691.1', '12.5', 'NA']
    >>> format_column([1e-9, 250.0])
    ['1.0e-09', '2.5e+02']
    """
    numbers = [float(value) + 0.0 for value in values]  # adding zero drops the sign of -0.0
    spec = _shared_spec([x for x in numbers if math.isfinite(x)], digits, min_decimals)
    return [format(x, spec) if math.isfinite(x) else _not_finite(x) for x in numbers]


def format_number(value: float, digits: int = 7, min_decimals: int = 0) -> str:
    """Format one number, as `format_column` does.

    Examples
    --------
    >>> format_number(9606.953205, digits=5)
    '9607'
    """
    return format_column([value], digits, min_decimals)[0]


def format_estimates(
    estimates: Iterable[float], errors: Iterable[float], digits: int = 4
) -> tuple[list[str], list[str]]:
    """Format estimates and their standard errors alike, to `digits` digits of the smallest.

    Examples
    --------
    >>> format_estimates([2.3102789, -0.0679552], [0.0674474, 0.0532137])
    (['2.31028', '-0.06796'], ['0.06745', '0.05321'])
    """
    numbers = [float(value) for value in (*estimates, *errors)]
    smallest = min((abs(x) for x in numbers if x and math.isfinite(x)), default=1.0)
    decimals = max(1, decimals_for(smallest, digits))
    cells = format_column((round(x, decimals) for x in numbers), digits)
    return cells[: len(cells) // 2], cells[len(cells) // 2 :]


def format_statistics(values: Iterable[float]) -> list[str]:
    """Format test statistics, to at most three decimals.

    Examples
    --------
    >>> format_statistics([34.2531, -1.27702])
    ['34.253', '-1.277']
    """
    return format_column((round(float(value), 3) for value in values), digits=4)


def format_pvalues(values: Iterable[float]) -> list[str]:
    """Format p-values to three significant digits.

    Examples
    --------
    >>> format_pvalues([1e-80, 1.163e-5, 0.2016, 0.05903])
    ['< 2e-16', '1.16e-05', '0.202', '0.059']
    """
    pvalues = [float(value) for value in values]
    cells: dict[float, str] = {}
    for low, high in ((SMALLEST_P, SMALLEST_PLAIN_P), (SMALLEST_PLAIN_P, math.inf)):
        group = [p for p in pvalues if low <= p < high]
        cells.update(zip(group, format_column(group, digits=3), strict=True))
    spaced = f"< {SMALLEST_P:.0e}"
    has_room = any(len(cell) >= len(spaced) for cell in cells.values())
    bound = spaced if has_room else spaced.replace(" ", "")
    return ["NA" if math.isnan(p) else cells.get(p, bound) for p in pvalues]


def stars(pvalue: float) -> str:
    """The mark that `LEGEND` gives a p-value.

    Examples
    --------
    >>> stars(0.004), stars(0.5)
    ('**', '')
    """
    return next((mark for limit, mark in STARS if pvalue <= limit), "")


def split_mark(cell: str) -> tuple[str, str]:
    """Return a printed number and the mark that hangs after it. Text has no mark."""
    return (found[1], found[2]) if (found := NUMBER.fullmatch(cell)) else (cell, "")


def decimals_for(value: float, digits: int) -> int:
    """How many decimals show `digits` significant digits of a finite, non-zero number."""
    return digits - 1 - math.floor(math.log10(abs(value)))


def _shared_spec(numbers: list[float], digits: int, min_decimals: int) -> str:
    """The shorter of the fixed and scientific formats that serve all of `numbers`."""
    most_digits, decimals = 1, 0
    for number in numbers:
        mantissa, _, exponent = f"{abs(number):.{digits - 1}e}".partition("e")
        needed = max(1, len(mantissa.rstrip("0")) - 1)
        most_digits, decimals = max(most_digits, needed), max(decimals, needed - 1 - int(exponent))
    fixed, scientific = (
        max([len(format(x, spec)) for x in numbers], default=0)
        for spec in (f".{decimals}f", f".{most_digits - 1}e")
    )
    return f".{most_digits - 1}e" if fixed > scientific else f".{max(decimals, min_decimals)}f"


def _not_finite(number: float) -> str:
    return "NA" if math.isnan(number) else "Inf" if number > 0 else "-Inf"
