"""Click logs in Criteo's format: a line has a label, 13 counts and 26 categories, with tabs between them.

Any field but the label may be empty. A category's field is a bag: it may hold several values, with commas between them.
"""

import array
import csv
import itertools
import math
import random
import zlib
from collections.abc import Iterable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from examples.shared.files import InputError, blaming

COUNTS = 13
BAGS = 26
FIELDS = 1 + COUNTS + BAGS
PADDING = 0  # The row of the embedding table that no value is hashed to.


class Clicks:
    def __init__(self, lines: Iterable[str], name: object, *, table_rows: int, limit: int) -> None:
        """Reads at most `limit` rows. `name` is for messages."""
        numbers, sizes, ids = array.array("f"), array.array("i"), array.array("i")
        for where, fields in itertools.islice(_rows(lines, name), limit):
            if _number(fields[0]) not in (0, 1):
                raise InputError(where, f"the label is {fields[0]!r}, and must be 0 or 1")
            numbers.append(float(fields[0]))
            for column, field in enumerate(fields[1 : 1 + COUNTS], 2):
                if (count := _number(field or "0")) is None:
                    raise InputError(where, f"field {column} is {field!r}, and must be a number or empty")
                numbers.append(math.copysign(math.log1p(abs(count)), count))
            for column, field in enumerate(fields[1 + COUNTS :]):
                bag = field.replace(",", " ").split()
                sizes.append(len(bag))
                ids.extend([1 + zlib.crc32(f"{column}:{value}".encode()) % (table_rows - 1) for value in bag])
        if not numbers:
            raise InputError(name, "the file has no rows")
        table = torch.frombuffer(numbers, dtype=torch.float32).view(-1, 1 + COUNTS)
        self.labels, self._counts = table[:, 0], table[:, 1:]
        self._sizes = torch.frombuffer(sizes, dtype=torch.int32).view(-1, BAGS)
        ids.append(PADDING)  # A buffer may not be empty.
        self._ids = torch.frombuffer(ids, dtype=torch.int32)
        self._starts = F.pad(self._sizes.sum(1).cumsum(0), (1, 0)).tolist()

    def __len__(self) -> int:
        return len(self.labels)

    def capacity(self, batch_size: int) -> int:
        """The most ids that a batch of different rows can hold."""
        return int(self._sizes.sum(1).topk(min(batch_size, len(self))).values.sum())

    def batch(self, rows: Tensor, capacity: int) -> tuple[Tensor, Tensor, Tensor]:
        """The counts, the ids of all bags end to end, and where each bag starts.

        The ids are padded to `capacity`. Bags' lengths then change only data, never a shape, so they compile nothing.
        """
        ids = torch.cat([self._ids[self._starts[row] : self._starts[row + 1]] for row in rows.tolist()])
        sizes = self._sizes[rows].flatten()
        offsets = sizes.cumsum(0, dtype=torch.int32) - sizes
        return self._counts[rows], F.pad(ids, (0, capacity - len(ids)), value=PADDING), offsets


def _number(field: str) -> float | None:
    try:
        number = float(field)
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def _rows(lines: Iterable[str], name: object) -> Iterator[tuple[str, list[str]]]:
    """Each row's place and fields. Blank lines and a header are passed over."""
    reader = csv.reader(lines, delimiter="\t")
    with blaming(name, csv.Error):
        stripped = ([field.strip() for field in fields] for fields in reader)
        for index, fields in enumerate(filter(any, stripped)):
            where = f"{name}:{reader.line_num}"
            if len(fields) < FIELDS or any(fields[FIELDS:]):
                layout = f"a label, {COUNTS} counts and {BAGS} categories"
                raise InputError(where, f"expected {FIELDS} fields with tabs between ({layout}), but got {len(fields)}")
            if index or not all(field and _number(field) is None for field in fields[: 1 + COUNTS]):
                yield where, fields[:FIELDS]


def generated_lines() -> Iterator[str]:
    """A log without end. A click depends on a count, a category, a pair of categories and a bag; the rest is noise."""
    draw = random.Random(0)
    effects = [draw.gauss(0, 1) for _ in range(20)]
    while True:
        counts = [int(draw.expovariate(0.1)) for _ in range(COUNTS)]
        bags = [[int(20 * draw.random())] for _ in range(BAGS)]
        bags[3] = draw.sample(range(20), draw.randrange(8))
        logit = math.log1p(counts[0]) - 3 + effects[bags[0][0]] + (1 if bags[1][0] % 2 == bags[2][0] % 2 else -1)
        logit += sum(effects[value] for value in bags[3]) / 2
        clicked = draw.random() < 1 / (1 + math.exp(-logit))
        fields = [*map(str, counts), *(",".join(f"{value:08x}" for value in bag) for bag in bags)]
        yield "\t".join([str(int(clicked)), *(field if draw.random() > 0.05 else "" for field in fields)]) + "\n"
