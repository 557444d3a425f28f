"""Arranging rows of data so that the solvers can see their structure.

A layout depends only on which values were observed, which points repeat and which directions
were used, so it is found once and serves every step of a fit.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..linalg.matrices import diagonal
from ..linalg.terms import DenseTerm, Term
from ..operators.noise import share_rows


@dataclass(frozen=True)
class Layout:
    """The map from a user's n rows of q values to the rows of a `System`.

    Attributes:
        rows: the user's rows that hold an observation.
        distinct: for each point on which the kernel is evaluated, a user's row at it.
        points: for each of `rows`, its point. None if they are all distinct.
        cells: for long-format data, the (column of y, output) of each of `rows`' one value.
            The system then has one row for each point and one column for each output.
        observed: the mask of the system's rows. None if it is complete.
        directions: "none"; "shared" by all rows or "learned", both folded into the kernel; or
            given for each of the "rows".
    """

    rows: Tensor
    distinct: Tensor
    points: Tensor | None
    cells: tuple[Tensor, Tensor] | None
    observed: Tensor | None
    directions: str
    d: int

    @classmethod
    def of(
        cls, x: Tensor, observed: Tensor, directions: Tensor | None, groups: list[Tensor]
    ) -> "Layout":
        """`groups` are masks of rows; rows in different groups never share a point."""
        rows = observed.any(1).nonzero()[:, 0]
        observed = observed[rows]
        vectors = None if directions is None else directions[rows]
        d = observed.shape[1] if vectors is None else vectors.shape[-1]
        if directions is None or vectors is None:
            kind = "none"
        elif directions.requires_grad:
            kind = "learned"
        else:
            kind = "shared" if (vectors == vectors[:1]).all() else "rows"

        distinct, points = rows, None
        if kind != "learned" and not x.requires_grad:  # else each copy needs its own gradient
            keys = torch.column_stack([x, *groups])[rows]
            distinct, points = _distinct(keys, rows)
        if kind in ("none", "rows") and (cells := _single_outputs(observed, vectors)) is not None:
            place = torch.arange(len(rows), device=x.device) if points is None else points
            if d > 1 and len(distinct) * d <= 4 * len(rows):
                grid = observed.new_zeros(len(distinct), d)
                grid[place, cells[1]] = True
                if grid.sum() == len(rows):
                    mask = None if grid.all() else grid
                    return cls(rows, distinct, place, cells, mask, "none", d)
        # Pooling a few repeats saves little, and with gaps it loses the Kronecker structure.
        worthwhile = 0.8 * len(rows) if observed.all() else 2 * len(rows) / d
        if kind != "rows" and len(distinct) > worthwhile:
            distinct, points = rows, None
        return cls(rows, distinct, points, None, None if observed.all() else observed, kind, d)

    @classmethod
    def plain(cls, x: Tensor, d: int) -> "Layout":
        """Every row as it stands, gaps included, with any directions folded into the kernel."""
        rows = torch.arange(len(x), device=x.device)
        return cls(rows, rows, None, None, None, "learned", d)

    @classmethod
    def by_row(cls, observed: Tensor, has_directions: bool, d: int) -> "Layout":
        """Every row as it stands, with its gaps and directions left to the system."""
        rows = torch.arange(len(observed), device=observed.device)
        mask = None if observed.all() else observed
        return cls(rows, rows, None, None, mask, "rows" if has_directions else "none", d)

    def rows_at(self, chosen: Tensor) -> Tensor:
        """The user's rows at the distinct points that the mask `chosen` marks."""
        return self.rows[chosen if self.points is None else chosen[self.points]]

    def restore(self, values: Tensor, like: Tensor) -> Tensor:
        """The system's (rows, q) values in the user's shape, NaN wherever `like` is."""
        if self.cells is not None:
            values = values[self.points, self.cells[1], None].expand(-1, like.shape[1])
        restored = values.new_zeros(like.shape).index_copy(0, self.rows, values)
        return restored.masked_fill(like.isnan(), torch.nan)

    def arrange(self, values: Tensor) -> Tensor:
        """The user's (n, q, k) values as the system's vectors."""
        values = values[self.rows]
        if self.cells is not None:
            assert self.points is not None
            grid = values.new_zeros(len(self.distinct), self.d, values.shape[-1])
            values = grid.index_put((self.points, self.cells[1]), self._single(values))
        return values if self.observed is None else values.where(self.observed[..., None], 0)

    def _single(self, values: Tensor) -> Tensor:
        assert self.cells is not None
        return values[torch.arange(len(values), device=values.device), self.cells[0]]

    def arrange_noise(self, blocks: Tensor) -> Tensor:
        """The user's noise blocks, (n, q, q) or one for all rows, as the system's."""
        if self.cells is None:
            return blocks if len(blocks) == 1 else share_rows(blocks[self.rows])
        variances = diagonal(blocks).expand(int(self.rows[-1]) + 1 if len(blocks) == 1 else -1, -1)
        grid = self.arrange(variances[..., None])[..., 0]
        if self.observed is not None:  # any variance serves a gap; take one that may be shared
            first = self.observed.to(torch.uint8).argmax(0, keepdim=True)
            grid = grid.where(self.observed, grid.gather(0, first).where(self.observed.any(0), 1))
        return share_rows(torch.diag_embed(grid))

    def folded(self, matrices: Tensor | None) -> Tensor | None:
        """The directions that the system does not hold: (1, q, d), (points, q, d) or None."""
        if matrices is None or self.directions not in ("shared", "learned"):
            return None
        return matrices[self.rows[:1] if self.directions == "shared" else self.rows]


def fold(term: Term, left: Tensor | None, right: Tensor | None) -> Term:
    """Applies the result of `Layout.folded` to the rows and to the columns of a term."""
    if right is None:
        return term
    if len(right) > 1:
        return DenseTerm(term.dense()).congruence(left, right)
    return term.congruence(None if left is None else left[0], right[0])


def _distinct(keys: Tensor, rows: Tensor) -> tuple[Tensor, Tensor | None]:
    """One of `rows` for each distinct key, and each row's place among those if any repeat."""
    order = torch.arange(len(keys), device=keys.device)
    if any(len(column.unique()) == len(keys) for column in keys.T[:5]):
        return rows, None
    for column in keys.T:  # sorts whole rows; `unique(dim=0)` compares them one by one
        order = order[column[order].argsort(stable=True)]
    is_new = torch.ones_like(order, dtype=torch.bool)
    is_new[1:] = (keys[order[1:]] != keys[order[:-1]]).any(1)
    if is_new.all():
        return rows, None
    return rows[order[is_new]], torch.empty_like(order).scatter_(0, order, is_new.cumsum(0) - 1)


def first_equal(keys: Tensor) -> Tensor:
    """For each row, the first one that equals it."""
    rows, places = _distinct(keys, torch.arange(len(keys), device=keys.device))
    return rows if places is None else rows[places]


def _single_outputs(observed: Tensor, vectors: Tensor | None) -> tuple[Tensor, Tensor] | None:
    """If each row observes exactly one output, its column in y and that output."""
    if not (observed.sum(1) == 1).all():
        return None
    columns = observed.nonzero()[:, 1]
    if vectors is None:
        return columns, columns
    vectors = vectors[observed]
    if ((vectors != 0).sum(1) == 1).all() and (vectors.sum(1) == 1).all():
        return columns, vectors.nonzero()[:, 1]
    return None
