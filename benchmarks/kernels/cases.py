"""The shapes at which each kernel is timed: from tiny to large, with odd ones among them."""

from dataclasses import dataclass, replace

CASES = {
    "attention": "the attention kernel under padding, causal and window masks",
    "step": "the attention kernel of a decode step, which also appends to the cache",
    "linear": "products with their epilogues",
    "norm": "layer norm and RMS norm, alone and after a residual add",
    "rotary": "rotary embedding",
    "mixture": "the experts' kernels with their router",
}


@dataclass(frozen=True)
class Attention:
    batch: int
    heads: int
    key_heads: int
    length: int
    size: int
    is_causal: bool = False
    is_padded: bool = False
    window: int = 0

    def __str__(self) -> str:
        heads = f"{self.heads}" + f"/{self.key_heads}" * (self.key_heads != self.heads)
        notes = ", causal" * self.is_causal + ", padded" * self.is_padded
        notes += f", window {self.window}" * bool(self.window)
        return f"{self.batch} x {heads} x {self.length} x {self.size}{notes}"

    def tiny(self) -> "Attention":
        cut = replace(self, batch=min(self.batch, 2), heads=2 * self.heads // self.key_heads, key_heads=2)
        return replace(cut, length=32 + self.length % 8, size=16, window=min(self.window, 8))


class Step(Attention):
    """One query, which is the last of `length` positions."""


class Rotary(Attention):
    """Queries and keys."""


@dataclass(frozen=True)
class Rows:
    rows: int
    width: int
    kind: str

    def __str__(self) -> str:
        return f"{self.rows} x {self.width}, {self.kind}"

    def tiny(self) -> "Rows":
        return replace(self, rows=min(self.rows, 5), width=32)


@dataclass(frozen=True)
class Product:
    rows: int
    width: int
    depth: int
    epilogue: str

    def __str__(self) -> str:
        return f"{self.rows} x {self.width} x {self.depth}, {self.epilogue}"

    def tiny(self) -> "Product":
        return replace(self, rows=min(self.rows, 5), width=48, depth=32)


@dataclass(frozen=True)
class Mixture:
    tokens: int
    width: int
    inner: int
    experts: int
    choices: int

    def __str__(self) -> str:
        return f"{self.tokens} x {self.width} x {self.inner}, {self.choices} of {self.experts}"

    def tiny(self) -> "Mixture":
        return Mixture(min(self.tokens, 5), 32, 16, 4, 2)


Shape = Attention | Rows | Product | Mixture

_SHAPES: dict[str, list[Shape]] = {
    "attention": [
        Attention(4, 32, 32, 2048, 128, is_causal=True, is_padded=True),
        Attention(32, 12, 12, 512, 64, is_padded=True),
        Attention(1, 12, 12, 128, 64, is_padded=True),
        Attention(8, 12, 12, 128, 64, is_padded=True),
        Attention(32, 12, 12, 77, 32, is_padded=True),
        Attention(32, 12, 12, 197, 64),
        Attention(8, 12, 12, 1500, 64),
        Attention(1, 24, 24, 4608, 128),
        Attention(3, 28, 4, 1001, 128, is_causal=True, is_padded=True),
        Attention(2, 8, 4, 4096, 256, is_causal=True, is_padded=True, window=512),
        Attention(1, 32, 8, 8192, 128, is_causal=True),
    ],
    "step": [
        Step(1, 12, 12, 128, 64),
        Step(1, 32, 8, 192, 128),
        Step(5, 28, 4, 1001, 128),
        Step(1, 32, 8, 16384, 128),
        Step(64, 32, 8, 2048, 128),
    ],
    "linear": [
        Product(1, 14336, 4096, "gate"),
        Product(16, 4096, 4096, "residual"),
        Product(77, 1536, 384, "gelu"),
        Product(128, 3072, 768, "gelu"),
        Product(128, 768, 3072, "residual"),
        Product(128, 14336, 4096, "gate"),
        Product(1001, 1003, 520, "bias"),
        Product(1024, 2304, 768, "bias"),
        Product(2048, 14336, 4096, "gate"),
        Product(2048, 4096, 14336, "residual"),
        Product(16384, 3072, 768, "gelu"),
        Product(16384, 768, 3072, "residual"),
    ],
    "norm": [
        Rows(1, 4096, "rms"),
        Rows(128, 768, "add, layer"),
        Rows(1001, 1003, "layer"),
        Rows(16384, 768, "add, layer"),
        Rows(65536, 128, "rms"),
        Rows(16384, 4096, "add, rms"),
    ],
    "rotary": [
        Rotary(1, 32, 8, 1, 128),
        Rotary(1, 32, 8, 128, 128),
        Rotary(3, 28, 4, 1001, 80),
        Rotary(8, 32, 8, 2048, 128),
    ],
    "mixture": [
        Mixture(1, 2048, 768, 128, 8),
        Mixture(16, 2048, 768, 128, 8),
        Mixture(8192, 2048, 768, 128, 8),
        Mixture(333, 2048, 1408, 60, 4),
        Mixture(1, 4096, 14336, 8, 2),
        Mixture(2048, 4096, 14336, 8, 2),
    ],
}


def shapes_of(case: str, is_tiny: bool) -> list[Shape]:
    return list(dict.fromkeys(shape.tiny() if is_tiny else shape for shape in _SHAPES[case]))
