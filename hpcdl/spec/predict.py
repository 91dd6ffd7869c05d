"""The `predict` part of a step."""

from typing import Any, Literal

from pydantic import field_validator

from hpcdl.spec.base import Count, Model


class ScoreWeightsSpec(Model):
    area: bool = False
    """`true` weights each point by cos(latitude), times the training's weights if it had any. It applies to each target
    whose source has latitudes."""


class PredictSpec(Model):
    model: str
    """The output of a `train` step. For an [ensemble](ensembles.md#predicting-with-all-members), the members' mean and
    spread are written."""
    data: str
    """A converted dataset. It may lack the targets. It must have the statistics and classes of the training data, so
    convert new files [with `like`](data.md#new-files-for-a-trained-model)."""
    split: str | None = None
    """The one split to predict, such as `test`. Default: all splits."""
    batch_size: Count | None = None
    """The samples in one call of the model, over all ranks. Default: the training's first `batch_size`, divided by its
    `accumulate`."""
    rollout: Count | None = None
    """[Forecasts this many steps ahead](forecasts.md#forecasting-several-steps-ahead) from every sample, by feeding the
    model its own output."""
    format: Literal["hdf5", "netcdf", "zarr"] = "hdf5"
    """The format of the [file of predictions](forecasts.md#the-file-of-predictions): `hdf5`, `netcdf` or `zarr`. The
    last two have the source's dates, coordinates and units."""
    weights: Literal["none"] | ScoreWeightsSpec | None = None
    """The [weights of the scores](forecasts.md#weighted-scores): `none` for plain scores, or `{area: true}`. Default:
    the training's `weights`, if the data has that field."""

    @field_validator("weights", mode="before")
    @classmethod
    def _check_weights(cls, value: Any) -> Any:
        if value not in (None, "none") and not isinstance(value, dict | ScoreWeightsSpec):
            raise ValueError(f"expected none or {{area: true}}, not {value!r}; leave it out for the training's weights")
        return value
