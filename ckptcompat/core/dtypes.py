"""torch's element types, known without importing torch."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class DType:
    name: str
    itemsize: int
    # The X of torch.XStorage. Types added since 2.1 have none and are saved as untyped bytes.
    storage_name: str | None = None
    # How `struct` spells one element, if it knows the type.
    struct_code: str | None = None

    @property
    def is_floating(self) -> bool:
        return "float" in self.name

    @property
    def is_complex(self) -> bool:
        return "complex" in self.name

    @property
    def is_quantized(self) -> bool:
        return self.name.startswith("q")

    @property
    def word_size(self) -> int:
        """How many bytes are reversed together when the byte order changes."""
        return self.itemsize // 2 if self.is_complex else self.itemsize


DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("bool", 1, "Bool", "?"),
        DType("uint8", 1, "Byte", "B"),
        DType("int8", 1, "Char", "b"),
        DType("int16", 2, "Short", "h"),
        DType("int32", 4, "Int", "i"),
        DType("int64", 8, "Long", "q"),
        DType("float16", 2, "Half", "e"),
        DType("bfloat16", 2, "BFloat16"),
        DType("float32", 4, "Float", "f"),
        DType("float64", 8, "Double", "d"),
        DType("complex64", 8, "ComplexFloat", "ff"),
        DType("complex128", 16, "ComplexDouble", "dd"),
        DType("qint8", 1, "QInt8"),
        DType("quint8", 1, "QUInt8"),
        DType("qint32", 4, "QInt32"),
        DType("quint4x2", 1, "QUInt4x2"),
        DType("quint2x4", 1, "QUInt2x4"),
        DType("uint16", 2, struct_code="H"),
        DType("uint32", 4, struct_code="I"),
        DType("uint64", 8, struct_code="Q"),
        DType("complex32", 4),
        DType("bcomplex32", 4),
        DType("float8_e4m3fn", 1),
        DType("float8_e4m3fnuz", 1),
        DType("float8_e5m2", 1),
        DType("float8_e5m2fnuz", 1),
        DType("float8_e8m0fnu", 1),
        DType("float4_e2m1fn_x2", 1),
        DType("bits8", 1),
        DType("bits16", 2),
        DType("bits1x8", 1),
        DType("bits2x4", 1),
        DType("bits4x2", 1),
        *(DType(f"{kind}{bits}", 1) for kind in ("int", "uint") for bits in range(1, 8)),
    )
}

# The types that weights can be cast to, with the other names that people use for them.
CAST_TARGETS = {
    "float16": ("half", "fp16"),
    "bfloat16": ("bf16",),
    "float32": ("float", "fp32"),
    "float64": ("double", "fp64"),
}

BY_STORAGE_NAME = {dtype.storage_name: dtype for dtype in DTYPES.values() if dtype.storage_name}
STRUCT_CODES = {dtype.name: dtype.struct_code for dtype in DTYPES.values() if dtype.struct_code}
