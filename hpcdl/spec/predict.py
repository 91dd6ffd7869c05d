"""The `predict` part of a step."""

from typing import Any, Literal

from pydantic import Field, field_validator

from hpcdl.spec.base import Count, Model


class ScoreWeightsSpec(Model):
    area: bool = Field(default=False, description="Multiply the training's weights, if any, by cos(latitude).")


class PredictSpec(Model):
    model: str = Field(description="A train step's output: one model, or an ensemble.")
    data: str = Field(description="A converted dataset.")
    split: str | None = Field(default=None, description="Default: every split.")
    batch_size: Count | None = Field(
        default=None, description="Samples in one call, over all ranks. Default: the training's."
    )
    rollout: Count | None = Field(
        default=None, description="So many steps from every sample, each fed the outputs of the one before."
    )
    format: Literal["hdf5", "netcdf", "zarr"] = Field(
        default="hdf5", description="Of the predictions. The last two have dates, coordinates and units."
    )
    weights: Literal["none"] | ScoreWeightsSpec | None = Field(
        default=None, description="Of the scores: none, or {area: true}. Default: the training's, if the data has them."
    )

    @field_validator("weights", mode="before")
    @classmethod
    def _check_weights(cls, value: Any) -> Any:
        if value not in (None, "none") and not isinstance(value, dict | ScoreWeightsSpec):
            raise ValueError(f"expected none or {{area: true}}, not {value!r}; leave it out for the training's weights")
        return value
