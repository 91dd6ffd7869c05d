"""The ways in which ragged fields make a batch. The loader needs these names too, without the cost of pydantic."""

from typing import Literal

Collate = Literal["pad", "concat"]
SUFFIXES: dict[Collate, str] = {"pad": "_mask", "concat": "_batch"}
"""For each way, the suffix in the name of the array that it adds beside a ragged field."""
