"""Benchmark results. Their field names are the keys of `tda benchmark --json`."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class TimingComparison:
    """Milliseconds per 128 tokens. `ratio` is `theirs / ours`. `equal` is None if the values were not compared."""

    work: str
    against: str
    ours: float
    theirs: float
    equal: bool | None = None
    ratio: float = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "ratio", self.theirs / self.ours)

    def __str__(self) -> str:
        values = {True: ", equal values", False: ", DIFFERENT VALUES", None: ""}[self.equal]
        return f"{self.work}: {self.ours:,.1f} ms; {self.against}: {self.theirs:,.1f} ms; {self.ratio:,.2f}x{values}"


@dataclass(frozen=True)
class RateMeasurement:
    """`figures` maps each unit to its value."""

    work: str
    figures: dict[str, float]

    def __str__(self) -> str:
        formatted = (f"{value:,.{0 if value >= 100 else 2}f} {unit}" for unit, value in self.figures.items())
        return f"{self.work}: {'; '.join(formatted)}"


BenchmarkResult = TimingComparison | RateMeasurement
