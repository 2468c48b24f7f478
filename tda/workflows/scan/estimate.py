"""The `estimate` field of a scan's summary."""

from tda.detectors.calibration import Calibration, FlaggedRanges
from tda.detectors.prevalence import PrevalenceEstimator
from tda.pipeline.state.fingerprint import Settings
from tda.pipeline.state.store import StateFile
from tda.workflows.scan.live_rows import LiveRowReader, UnreadableShardError
from tda.workflows.scan.score_index import ScoreIndex


def build_estimate_field(file: StateFile, calibration: Calibration, flagged_ranges: FlaggedRanges) -> Settings | None:
    """Estimate the machine fraction of all scored rows of `file`. Return None if there are none to read."""
    estimator = PrevalenceEstimator.from_calibration(calibration)
    try:
        index = ScoreIndex(LiveRowReader(file), estimator)
    except UnreadableShardError:
        return None  # the summary must still be written; the report's warning names the shard
    index.save_cache()
    if not (estimate := estimator.estimate_fraction(index.get_segment_histograms().sum(axis=0))):
        return None
    return {
        "point": estimate.point,
        "machine_share": (estimate.low, estimate.high),
        "fits_references": estimate.fits_references,
        "has_machine_references": estimator.has_machine_references,
        "human_flagged": flagged_ranges.human,
        "machine_flagged": flagged_ranges.machine,
    }
