"""A `torch.compile` backend that runs attention, norms and MLPs on fused Triton kernels.

`torch.compile(model, backend="fxinject")` needs no import; this package adds the reports, typed options
and a door for DeepSpeed scripts.
"""

from .backend import explain
from .inference import init_inference
from .options import Options
from .report import Miss, Report, record

__all__ = ["Miss", "Options", "Report", "explain", "init_inference", "record"]
