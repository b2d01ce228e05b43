"""The file around a saved model: its version and checksum, and numbers as strict JSON."""

import hashlib
import json
import math
import os
import shutil
import uuid
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array, issparse

from negbin.errors import ModelFileError, running_version
from negbin.matrix import Floats, Mask

FORMAT = "negbin model"
VERSION = 1
"""It rises with any change that an earlier negbin would misread. Every version stays readable."""


def write(model: dict[str, Any], path: str | os.PathLike[str]) -> None:
    """Write a model's values, so that the path has either the whole new file or the earlier one."""
    header = {"format": FORMAT, "version": VERSION, "written_by": f"negbin {running_version()}"}
    text = _laid_out({**header, "sha256": _checksum(model), "model": model}) + "\n"
    target = Path(path).resolve()
    draft = target.with_name(f".{uuid.uuid4().hex}.json")
    try:
        with draft.open("x", encoding="ascii") as file:
            if target.exists():
                shutil.copymode(target, draft)
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, os.fspath(path)) from error
    finally:
        draft.unlink(missing_ok=True)


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return a model's values, or refuse a file that is foreign, newer, cut short or altered."""
    name = repr(os.fspath(path))
    try:
        saved = json.loads(Path(path).read_bytes())
    except (ValueError, RecursionError) as error:
        raise ModelFileError(
            f"{name} is not complete JSON ({error}), so it is truncated, or was not written by "
            "fit.save(); copy or save it again, and open a pickle with pickle.load"
        ) from error
    if not isinstance(saved, dict) or saved.get("format") != FORMAT:
        raise ModelFileError(f"{name} is not a negbin model; nb.load reads what fit.save() wrote")
    version = saved.get("version")
    if type(version) is int and version > VERSION:
        raise ModelFileError(
            f"{name} has version {version} of the format, from a newer negbin, and this one reads "
            f"up to version {VERSION}; upgrade with: pip install --upgrade negbin"
        )
    model = saved.get("model")
    is_known = type(version) is int and version > 0 and isinstance(model, dict)
    if not is_known or saved.get("sha256") != _checksum(model):
        raise ModelFileError(
            f"{name} has been altered since it was saved, as its version or checksum shows; "
            "restore the original, or save the fit again"
        )
    return dict(saved["model"])


def plain(values: ArrayLike | None) -> Any:
    """Return a number or an array as JSON has them, with ``"inf"``, ``"-inf"`` and ``"nan"``."""
    if values is None:
        return None
    array = np.asarray(values, dtype=float)
    if np.isfinite(array).all():
        return array.tolist()
    return str(float(array)) if array.ndim == 0 else [plain(part) for part in array]


def floats(values: Any, *shape: int) -> Floats:
    """Read what `plain` wrote, as an array of this shape. One length may be -1, for any."""
    array = np.array(values, dtype=float)
    if array.size == 0 and (-1 in shape or not math.prod(shape)):
        return array.reshape([max(length, 0) for length in shape])
    is_shaped = array.ndim == len(shape) and all(
        wanted in (-1, length) for wanted, length in zip(shape, array.shape, strict=True)
    )
    if values is None or not is_shaped:
        raise ValueError(f"an array has the shape {array.shape}, where the model needs {shape}")
    return array


def plain_matrix(matrix: Any) -> Any:
    """Return a dense matrix as its rows, and a sparse one as its entries with their positions."""
    if not issparse(matrix):
        return plain(matrix)
    entries = cast(Any, matrix).tocoo()
    return {
        "shape": list(entries.shape),
        "rows": entries.row.tolist(),
        "columns": entries.col.tolist(),
        "values": plain(entries.data),
    }


def matrix(saved: Any, n_rows: int, n_columns: int) -> Any:
    """Read what `plain_matrix` wrote. A sparse matrix may have any number of rows, for -1."""
    if not isinstance(saved, dict):
        return floats(saved, n_rows, n_columns)
    shape = (saved["shape"][0] if n_rows < 0 else n_rows, n_columns)
    places = tuple(np.array(saved[key], dtype=np.intp) for key in ("rows", "columns"))
    return csr_array((floats(saved["values"], -1), places), shape=shape)


def triangle(square: Floats) -> list[Any]:
    """Return the rows of a matrix as far as its diagonal."""
    return [plain(row[: index + 1]) for index, row in enumerate(square)]


def from_triangle(saved: Any, size: int) -> Floats:
    """Return the lower triangular matrix that `triangle` wrote."""
    rows = [floats(row, index + 1) for index, row in zip(range(size), saved, strict=True)]
    lower = np.zeros((size, size))
    lower[np.tril_indices(size)] = np.concatenate([[], *rows])
    return lower


def symmetric(saved: Any, size: int) -> Floats:
    """Return the symmetric matrix that `triangle` wrote."""
    lower = from_triangle(saved, size)
    return lower + np.tril(lower, -1).T


def mask(positions: Any, size: int) -> Mask:
    """Return the mask that is true at some positions."""
    chosen = np.zeros(size, dtype=bool)
    chosen[np.array(positions, dtype=np.intp)] = True
    return chosen


def _checksum(model: object) -> str:
    return hashlib.sha256(json.dumps(model, separators=(",", ":")).encode()).hexdigest()


def _laid_out(value: Any, margin: str = "\n") -> str:
    """Return JSON in which each small object, and each row of numbers, has a line to itself."""
    members = list(value.values()) if isinstance(value, dict) else value
    if not isinstance(members, list) or not any(isinstance(m, dict | list) for m in members):
        comma = "," if isinstance(value, list) else ", "
        return json.dumps(value, allow_nan=False, separators=(comma, ": "))
    inner = margin + " "
    lines = [_laid_out(member, inner) for member in members]
    if isinstance(value, list):
        return f"[{inner}{f',{inner}'.join(lines)}{margin}]"
    lines = [f"{json.dumps(key)}: {line}" for key, line in zip(value, lines, strict=True)]
    return f"{{{inner}{f',{inner}'.join(lines)}{margin}}}"
