"""The closure cache. Format 2 pickles refer to it by this module's name."""

from dataclasses import dataclass, field
from typing import Any

from swarmfit.optim.serialization import rename_keys

_FORMAT_2_ATTRIBUTES = {
    "differentiates": "needs_autograd",
    "vectorises": "is_vectorisable",
    "steps": "step_count",
}


@dataclass
class ClosureCache:
    """The properties of a closure that earlier steps detected.

    Attributes:
        needs_autograd: Whether the closure must run with gradients enabled.
        is_vectorisable: For each `get_trace_key`, whether `vmap` reproduced the closure's losses.
        step_count: The number of steps taken with `vectorise=True`.
    """

    needs_autograd: bool = False
    is_vectorisable: dict[int, bool] = field(default_factory=dict)
    step_count: int = 0

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(rename_keys(state, _FORMAT_2_ATTRIBUTES))


Findings = ClosureCache  # The name in format 2 pickles.
