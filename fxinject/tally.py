"""What has been compiled for one model, and the warning if none of it fused."""

import logging
import warnings

from .report import Report, combined, publish

log = logging.getLogger(__name__)


class Tally:
    """The reports of one model's graphs. Some graphs have nothing to fuse; only all of them is news."""

    def __init__(self, warns: bool = True) -> None:
        self.reports: list[Report] = []
        self.frames: set[int] = set()
        """The code objects that Dynamo has traced, by identity. Graph breaks make them several."""
        self._settled = not warns

    def add(self, report: Report) -> None:
        log.info("%s", report)
        self.reports.append(report)
        publish(report)

    def after_call(self) -> None:
        if self.reports:
            self.warn_if_nothing_fused()

    def warn_if_nothing_fused(self) -> None:
        if self._settled:
            return
        self._settled = True
        if not (report := combined(self.reports)).fused:
            advice = "Results are right, but no attention, norm or MLP runs on fxinject's kernels."
            warnings.warn(f"fxinject {report}\n{advice}", stacklevel=2)
