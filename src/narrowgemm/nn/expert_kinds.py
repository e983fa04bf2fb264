"""Packed experts for float modules that differ from `moe`. Pickled models hold these classes."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from narrowgemm.nn.experts import Experts, Finish
from narrowgemm.nn.fused import FusedExperts
from narrowgemm.nn.linear import GroupedLinear
from narrowgemm.nn.own_steps import NORM, normalized
from narrowgemm.operands.call import check_wide


def packed_experts(
    fused: FusedExperts, source: Module, gate_up: GroupedLinear, down: GroupedLinear
) -> Experts:
    """What computes the float module `source`, which `fused` describes. It shares its norm."""
    if not fused.has_norm:
        return (Experts if fused.takes_routing else PresortedExperts)(
            gate_up, down, fused.activation
        )
    experts = NormedExperts(gate_up, down, fused.activation)
    experts.float_class = type(source)
    experts.add_module(NORM, source.get_submodule(NORM))
    return experts


class PresortedExperts(Experts):
    """Llama 4's, which are given every token for every expert, times that expert's weight for it.

    That weight is zero unless the token chose the expert, and a row of zeros gives zeros. So such
    rows are dropped, and only the chosen experts' weights are read.
    """

    def forward(self, hidden_states: Tensor, **updates: Any) -> Tensor:  # type: ignore[override]
        """[E * tokens, H], with all of the first expert's rows first."""
        check_wide("hidden_states", hidden_states)
        rows = hidden_states.reshape(-1, hidden_states.shape[-1])
        is_chosen = rows.ne(0).any(-1).view(self.num_experts, len(rows) // self.num_experts)
        experts = torch.arange(self.num_experts, device=rows.device)[:, None]
        ids = torch.where(is_chosen, experts, -1).view(-1, 1)
        return super().forward(rows, ids, torch.ones_like(ids, dtype=torch.float32), **updates)


class NormedExperts(Experts):
    """Each expert's result goes through the float module's own norm, before they are summed."""

    float_class: type[Module]

    def _finish(self) -> Finish:
        return self._normalized

    def _normalized(self, rows: Tensor, sizes: Tensor) -> Tensor:
        places = torch.arange(len(rows), device=rows.device)
        # The rows of dropped slots come last, and belong to no expert.
        experts = torch.bucketize(places, sizes.cumsum(0)[:-1], right=True)
        return normalized(self.float_class, self, rows, experts)
