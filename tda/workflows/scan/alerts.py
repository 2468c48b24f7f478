"""Alert if too many of the rows added to a scan since its last summary are flagged."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from tda.errors import UsageError
from tda.io.storage import NotFound, join_uri
from tda.pipeline.state.store import OutputDirectory
from tda.workflows.scan.counts import VerdictCounts

ALERT_STATUS = 3


@dataclass(frozen=True)
class Alert:
    """The result of `--fail-above`.

    `raised` is true if `share` exceeds `limit`. If `share` is None, it is true if rows were added but none was scored.
    """

    limit: float
    share: float | None
    raised: bool

    def to_json(self) -> dict[str, Any]:
        return {"limit": self.limit, "share": self.share, "raised": self.raised}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        return cls(data["limit"], data["share"], data["raised"])


def evaluate_alert(output: OutputDirectory, added: VerdictCounts, limit: float) -> Alert:
    """Return the alert for `added` at `limit`, or the pending alert of an earlier run.

    A raised alert is stored until `mark_alert_delivered`, so that the run after a kill raises it again.
    """
    flagged_fraction = added.share_flagged
    alert = Alert(limit, flagged_fraction, added.rows > 0 if flagged_fraction is None else flagged_fraction > limit)
    if not alert.raised or flagged_fraction is None:
        with suppress(NotFound):
            return Alert.from_json(json.loads(output.storage.read(_get_pending_alert_uri(output))[0]))
    if alert.raised:
        output.storage.write(_get_pending_alert_uri(output), json.dumps(alert.to_json()).encode())
    return alert


def mark_alert_delivered(output: OutputDirectory) -> None:
    """Delete the pending alert of `output`."""
    output.storage.delete_files([_get_pending_alert_uri(output)])


def _get_pending_alert_uri(output: OutputDirectory) -> str:
    return join_uri(output.uri, "state", "alert.json")


def check_alert_limit(limit: float, is_calibrated: bool) -> None:
    """Raise UsageError unless `limit` is a fraction and the detector is calibrated."""
    if not 0 <= limit <= 1:
        raise UsageError(f"--fail-above must be a fraction from 0 to 1, such as 0.05 for 5%; got {limit:g}.")
    if not is_calibrated:
        raise UsageError(
            "this detector is not calibrated, so it flags nothing and --fail-above could never alert. "
            "Run `tda calibrate` on human texts."
        )
