"""Dataclasses whose fields are tensors with the same leading dimensions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class TensorFields:
    """A field may itself be a `TensorFields`. Indexing applies to every tensor."""

    def get_fields(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def flatten_fields(self, prefix: str = "") -> dict[str, Tensor]:
        """Every tensor by its dotted name, in the order that `map_tensors` visits them."""
        tensors: dict[str, Tensor] = {}
        for name, value in self.get_fields().items():
            tensors |= (
                value.flatten_fields(f"{prefix}{name}.") if isinstance(value, TensorFields) else {prefix + name: value}
            )
        return tensors

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> Self:
        return type(self)(
            *(
                value.map_tensors(function) if isinstance(value, TensorFields) else function(value)
                for value in self.get_fields().values()
            )
        )

    def __getitem__(self, index: Any) -> Self:
        return self.map_tensors(lambda tensor: tensor[index])

    @classmethod
    def cat(cls, items: Sequence[Self], dim: int = 0) -> Self:
        columns = zip(*(item.get_fields().values() for item in items), strict=True)
        return cls(
            *(
                column[0].cat(column, dim) if isinstance(column[0], TensorFields) else torch.cat(column, dim)
                for column in columns
            )
        )
