"""The comparison by which every kernel and plan is trusted: the relative error of each tensor."""

from collections.abc import Mapping

import torch
from torch import Tensor

from lmkiln.hardware.config import Precision
from lmkiln.hardware.isolation import Failure

Results = dict[str, Tensor]  # by name, in the order in which they are computed

# Rounding stays well under each. A gradient that is 10% off is above all but FP8's.
TOLERANCE = {"fp32": 2e-3, "tf32": 3e-2, "fp16": 3e-2, "bf16": 6e-2, "fp8": 0.4}
# The mixing scalars' gradients are long sums that nearly cancel, so rounding weighs more in them.
SCALARS, SCALAR_ALLOWANCE = "gradient of the mixing scalars", 2.5
FEW = 8  # values in a weight, up to which it counts among those scalars


def largest_error(
    results: Results,
    reference: Mapping[str, Tensor],
    precision: Precision,
    *,
    negligible: float = 0.0,
    whose: str = "the CPU's",
) -> float:
    """Return the largest error, or raise a `Failure` that names the first past the tolerance.

    A gradient is measured against at least the `negligible` share of the largest one.
    """
    errors, wanted = [], _with_scalars({name: reference[name] for name in results})
    gradients = (float(x.norm()) for name, x in wanted.items() if name.startswith("gradient"))
    floor = negligible * max(gradients, default=0)
    for name, result in _with_scalars(results).items():
        size = max(float(wanted[name].norm()), floor * name.startswith("gradient"), 1e-30)
        error = float((result.float() - wanted[name]).norm()) / size
        errors.append(error / (SCALAR_ALLOWANCE if name == SCALARS else 1))
        if not errors[-1] <= TOLERANCE[precision]:
            raise Failure("wrong", f"the {name} is {error:.1%} off {whose}")
    return max(errors)


def _with_scalars(results: Results) -> Results:
    """Make one vector of the scalars' gradients, since one alone may be near zero."""
    few = [name for name, x in results.items() if name.startswith("gradient") and x.numel() <= FEW]
    joined: Results = {}
    for name, result in results.items():
        if name not in few:
            joined[name] = result
        elif name == few[-1]:
            joined[SCALARS] = torch.cat([results[scalar].flatten() for scalar in few])
    return joined
