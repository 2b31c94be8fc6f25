"""The engine's activations, and views of them."""

import torch

# The most values that an operation expands at once, which bounds its scratch.
PIECE = 2**25


class Buffer:
    """Zeroed 32-bit words, each of which is used either as a float or as an integer."""

    def __init__(self, size: int, device: torch.device) -> None:
        floats = torch.zeros(size // 4, dtype=torch.float32, device=device)
        self.words = floats.view(torch.int32)
        self._floats = floats
        self._views: dict[tuple[int, ...], torch.Tensor] = {}

    def view(self, *description: int) -> torch.Tensor:
        """[rows, heads, width], as src/core/tensor.h describes it."""
        if (view := self._views.get(description)) is None:
            is_index, offset, rows, heads, width, row_stride, head_stride = description
            whole = self.words if is_index else self._floats
            view = whole.as_strided((rows, heads, width), (row_stride, head_stride, 1), offset)
            self._views[description] = view
        return view
