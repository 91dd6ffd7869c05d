"""bfloat16 for NumPy. Its library is loaded only when needed, as a user's container may lack it."""

import numpy as np

from hpcdl.errors import HpcdlError


def bfloat16() -> np.dtype:
    try:
        import ml_dtypes
    except ModuleNotFoundError:
        raise HpcdlError("gradient_compression needs a package that is missing: pip install ml-dtypes") from None
    return np.dtype(ml_dtypes.bfloat16)


def dtype_named(name: str) -> np.dtype:
    return bfloat16() if name == "bfloat16" else np.dtype(name)
