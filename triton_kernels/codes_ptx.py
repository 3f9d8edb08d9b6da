"""PTX that makes half precision from codes, two weights at a time, by writing a code's bits into a float.

A conversion instruction for each weight would take longer than its load.
"""

from typing import Any

import triton
import triton.language as tl


@triton.constexpr_function
def bytes_to_pairs(kind: str, is_bfloat: bool, count: int) -> str:
    """PTX that widens two or four codes. sm_80 has `fma` for pairs, but no `sub` or `mul`."""
    head = "mov.b32 codes, $2;" if count == 4 else "cvt.u32.u16 codes, $1;"
    if kind == "fp8":  # With its sign extended and then shifted, a code is a tiny float.
        shift, mask, factor, offset = (
            (4, "87F0", "7B80", "8000") if is_bfloat else (7, "BF80", "5C00", "8000")
        )
        picks, tail = ("0x9180", "0xB3A2"), f"shl.b32 a, a, {shift}; and.b32 a, a, 0x{mask * 2};"
    else:  # The smallest floats are evenly spaced, so code + 128 is one as it stands.
        factor, offset = ("7E80", "BF80") if is_bfloat else ("7800", "B400")
        head, picks, tail = f"{head} xor.b32 codes, codes, 0x80808080;", ("0x4140", "0x4342"), ""
    head += f"mov.b32 b, 0x{factor * 2}; mov.b32 c, 0x{offset * 2};"
    fma = "fma.rn.bf16x2" if is_bfloat else "fma.rn.f16x2"
    pairs = [f"prmt.b32 a, codes, 0, {pick}; {tail} {fma} ${n}, a, b, c;" for n, pick in enumerate(picks)]
    return f"{{ .reg .b32 a, b, c, codes; {head} {' '.join(pairs[: count // 2])} }}"


@triton.constexpr_function
def shrunk_by(format: Any) -> int:
    """No half holds the factor that would restore int8's tiny floats. The row's scale does the rest."""
    return 1 if format.kind != "int8" or not format.in_pairs else 128 if format.wide == tl.bfloat16 else 512


@triton.constexpr_function
def raised_by(format: Any) -> int:
    """Under the exponent of this number, a nibble in the right place counts in ones."""
    return 128 if format.wide == tl.bfloat16 else 64


@triton.constexpr_function
def words_to_pairs(kind: str, is_bfloat: bool, is_raised: bool) -> str:
    """PTX that makes $0 to $7 from a word in $8 and its group's scale and zero, or from three planes."""
    fma = "fma.rn.bf16x2" if is_bfloat else "fma.rn.f16x2"
    head, tail = "", ""
    if kind == "int4":
        low, base, one, offset = (0, "4300", "3F80", "C308") if is_bfloat else (4, "5400", "3C00", "D480")
        tail = f"lop3.b32 a, a, {0x000F000F << low}, 0x{base * 2}, 0xEA;"
        pairs = [f"{'shl' if by < 0 else 'shr'}.b32 a, $8, {abs(by)};" for by in range(-low, 16 - low, 4)]
        if not is_raised:
            head = "prmt.b32 scale, $9, $9, 0x1010; prmt.b32 zero, $9, $9, 0x3232;"
            head += f"mov.b32 b, 0x{one * 2}; mov.b32 c, 0x{offset * 2};"
            tail += f"{fma} a, a, b, c; {fma} a, a, scale, zero;"
    else:
        head = "and.b32 b, $10, 0x87878787; shf.r.wrap.b32 c, $10, $10, 4; and.b32 c, c, 0x87878787;"
        head += "mov.b32 scale, 0x7B807B80; mov.b32 zero, 0x80008000;"
        pairs = [
            f"prmt.b32 a, {each}, {pick};" for each in ("$8, b", "$9, c") for pick in ("0x5140", "0x7362")
        ]
        tail = f"{fma} a, a, scale, zero;"
    body = "".join(f"{pair} {tail} mov.b32 {{${2 * i}, ${2 * i + 1}}}, a;" for i, pair in enumerate(pairs))
    return f"{{ .reg .b32 a, b, c, scale, zero; {head} {body} }}"


@triton.constexpr_function
def registers(inputs: int) -> str:
    return ",".join(["=h"] * 8 + ["r"] * inputs)
