"""Classic count data sets, for examples and for checks against other software."""

from importlib.resources import files

import pandas as pd

__all__ = ["medpar", "quine", "seatbelts"]


def medpar() -> pd.DataFrame:
    """Length of hospital stay of 1,495 Medicare patients in Arizona, 1991.

    Returns
    -------
    pandas.DataFrame
        A new frame with a row a patient, and these integer columns:

        - ``los``: days in hospital;
        - ``hmo``: 1 for a member of a health maintenance organisation;
        - ``white``: 1 for a patient who identified as white;
        - ``died``: 1 if the patient died;
        - ``age80``: 1 if aged 80 or more;
        - ``type``: the admission was elective (1), urgent (2) or an emergency (3);
        - ``type1``, ``type2``, ``type3``: indicators of those three;
        - ``provnum``: the hospital's identifier.

    References
    ----------
    From the US national Medicare inpatient database, as published with Hilbe, J. M. (2011),
    *Negative Binomial Regression*, 2nd edition, Cambridge University Press, in his R package
    COUNT.

    Examples
    --------
    >>> import negbin as nb
    >>> nb.datasets.medpar().shape
    (1495, 10)
    """
    return _read("medpar.csv")


def quine() -> pd.DataFrame:
    """Days absent from school of 146 children in Walgett, New South Wales.

    Returns
    -------
    pandas.DataFrame
        A new frame with a row a child. The four factors are categorical, with R's levels:

        - ``Eth``: Aboriginal (``A``) or not (``N``);
        - ``Sex``: ``F`` or ``M``;
        - ``Age``: primary school (``F0``), or forms ``F1`` to ``F3``;
        - ``Lrn``: average (``AL``) or slow (``SL``) learner;
        - ``Days``: days absent in the school year.

    References
    ----------
    Collected by S. Quine, and quoted in Aitkin, M. (1978), "The analysis of unbalanced cross
    classifications", *Journal of the Royal Statistical Society A* 141, 195-223. Published with
    Venables, W. N. and Ripley, B. D. (2002), *Modern Applied Statistics with S*, 4th edition,
    Springer, in their R package MASS.

    Examples
    --------
    >>> import negbin as nb
    >>> list(nb.datasets.quine()["Age"].cat.categories)
    ['F0', 'F1', 'F2', 'F3']
    """
    return _read("quine.csv").astype(dict.fromkeys(["Eth", "Sex", "Age", "Lrn"], "category"))


def seatbelts() -> pd.DataFrame:
    """Monthly road casualties in Great Britain, 1969 to 1984.

    Returns
    -------
    pandas.DataFrame
        A new frame with a row a month, in order of time:

        - ``year``, ``month``: the date, with January as 1;
        - ``DriversKilled``, ``VanKilled``: drivers of cars, and of vans, who were killed;
        - ``drivers``, ``front``, ``rear``: car drivers, and passengers in front and rear seats,
          who were killed or seriously injured;
        - ``kms``: the distance driven;
        - ``PetrolPrice``: the price of petrol;
        - ``law``: 1 from February 1983, when seat belts were compulsory in front seats.

    References
    ----------
    Harvey, A. C. and Durbin, J. (1986), "The effects of seat belt legislation on British road
    casualties", *Journal of the Royal Statistical Society A* 149, 187-227. Published as
    ``Seatbelts`` in R's package datasets.

    Examples
    --------
    >>> import negbin as nb
    >>> nb.datasets.seatbelts().shape
    (192, 10)
    """
    return _read("seatbelts.csv")


def _read(name: str) -> pd.DataFrame:
    with (files(__name__) / name).open("rb") as file:
        return pd.read_csv(file)
