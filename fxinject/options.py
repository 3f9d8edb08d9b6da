"""What `torch.compile(..., backend="fxinject", options=...)` accepts."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from torch.distributed.device_mesh import DeviceMesh

from .triton_kernels.widen import FORMATS

RULES = ("attention", "mask", "norm", "mlp", "linear", "rotary", "experts", "routing")
_MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


@dataclasses.dataclass(frozen=True)
class Options:
    """Pass one as `options=`, or pass a dict of its fields."""

    disable: Collection[str] = ()
    """Rules to turn off, out of `RULES`."""
    inductor: bool | None = None
    """Whether Inductor compiles what no rule matched. By default it does on CUDA."""
    tensor_parallel: bool | DeviceMesh = False
    """Shards the model over the default process group, or over a mesh with one dimension."""
    replay: bool = True
    """Whether small calls outside `generate` are replayed from CUDA graphs."""
    weights: str | None = None
    """The format, out of `FORMATS`, that replaces the model's matrices. See docs/narrow-weights.md."""

    def __post_init__(self) -> None:
        names: Any = [self.disable] if isinstance(self.disable, str) else self.disable
        if not isinstance(names, Collection) or any(str(name).lower() not in RULES for name in names):
            raise ValueError(
                f"fxinject: option 'disable' takes any of {_listed(RULES)}; got {self.disable!r}"
            )
        object.__setattr__(self, "disable", tuple(sorted({name.lower() for name in names})))
        if not isinstance(self.inductor, bool | None):
            raise ValueError(f"fxinject: option 'inductor' takes True, False or None; got {self.inductor!r}")
        if not isinstance(self.replay, bool):
            raise ValueError(f"fxinject: option 'replay' takes True or False; got {self.replay!r}")
        if self.weights is not None:
            if not isinstance(self.weights, str) or self.weights.lower() not in FORMATS:
                raise ValueError(
                    f"fxinject: option 'weights' takes {_listed(FORMATS)} or None; got {self.weights!r}"
                )
            object.__setattr__(self, "weights", self.weights.lower())
        ranks = self.tensor_parallel
        if not (isinstance(ranks, bool) or (isinstance(ranks, DeviceMesh) and ranks.ndim == 1)):
            raise ValueError(
                "fxinject: option 'tensor_parallel' takes True, False or a DeviceMesh with one dimension,"
                f" such as mesh['tp']; got {ranks!r}"
            )


def _listed(names: Collection[str]) -> str:
    return ", ".join(map(repr, names))


def parse_options(mode: str | None = None, options: Options | Mapping[str, Any] | None = None) -> Options:
    """Reads `torch.compile`'s arguments. Inductor's modes are accepted, and all fuse alike."""
    if mode is not None and mode not in _MODES:
        raise ValueError(f"fxinject: unknown mode {mode!r}; valid modes are {_listed(_MODES)}")
    if isinstance(options, Options):
        return options
    valid = [field.name for field in dataclasses.fields(Options)]
    if not isinstance(options, Mapping | None):
        raise ValueError(f"fxinject: options must be an Options or a dict with keys out of {_listed(valid)}")
    if unknown := [name for name in options or {} if name not in valid]:
        raise ValueError(f"fxinject: unknown option {_listed(unknown)}; valid options are {_listed(valid)}")
    return Options(replay=False) if mode == "max-autotune-no-cudagraphs" else Options(**(options or {}))
