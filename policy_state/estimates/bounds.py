"""The ranges that policies' parameters may take. All are finite, so that no score can be NaN."""

from typing import Annotated

from msgspec import Meta

NonNegative = Annotated[float, Meta(ge=0, le=1e6)]
Positive = Annotated[float, Meta(ge=1e-6, le=1e6)]
Scale = Annotated[float, Meta(ge=1e-3, le=1e3)]  # a standard deviation, so that its square is Positive
Risk = Annotated[float, Meta(ge=1e-12, lt=1)]
Windows = Annotated[int, Meta(ge=1, le=10**9)]

RewardBound = Annotated[Positive, Meta(description="The largest possible reward.")]
Delta = Annotated[Risk, Meta(description="The chance allowed for the confidence bound to fail.")]
NoiseVariance = Annotated[Positive, Meta(description="The variance of a reward about its mean.")]
Ridge = Annotated[Positive, Meta(description="The ridge penalty on the weights (lambda).")]
WeightBound = Annotated[Positive, Meta(description="A bound on the length of the true weight vector.")]
Exploration = Annotated[NonNegative, Meta(description="The weight of the bonus for exploring.")]
Deviation = Annotated[Scale, Meta(description="The standard deviation of a reward about its mean.")]
History = Annotated[Windows, Meta(description="How many of the latest windows are still inferred.")]
Sweeps = Annotated[int, Meta(ge=1, le=1000, description="Rounds of variational updates in each window.")]
