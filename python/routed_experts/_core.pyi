from collections.abc import Sequence
from typing import Any, Self, TypeAlias, TypedDict, final, type_check_only

from typing_extensions import Buffer, disjoint_base

__all__ = [
    "VERSION",
    "BatchPlan",
    "BodyReader",
    "Document",
    "Geometry",
    "Layout",
    "Options",
    "OwnedBytes",
    "Rows",
    "Source",
    "Text",
    "check",
    "check_ids",
    "compare",
    "compose",
    "count",
    "decode",
    "decode_reply",
    "diff",
    "encode",
    "expert_load",
    "is_routing_text",
    "join",
    "parse_json",
    "register_errors",
    "release_pool",
]

_Shape: TypeAlias = tuple[int, int, int]
_Decoded: TypeAlias = tuple[OwnedBytes, _Shape, str, int, int]
_Lengths: TypeAlias = tuple[int, int, int | None]

VERSION: str

@final
class OwnedBytes:
    def __buffer__(self, flags: int, /) -> memoryview: ...

@disjoint_base
class Rows:
    def __new__(cls, bytes: Buffer, shape: _Shape, dtype: str, start: int, padding: int) -> Self: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...
    @property
    def _bytes(self) -> Buffer: ...
    @property
    def shape(self) -> _Shape: ...
    @property
    def dtype(self) -> str: ...
    @property
    def start(self) -> int: ...
    @property
    def padding(self) -> int: ...

@final
class Layout:
    def __new__(cls, layers: object, top_k: object, num_experts: object, dense: object, hash: object) -> Self: ...

@final
class Options:
    def __new__(
        cls,
        *,
        max_seq_len: int | None = None,
        pad: str | None = ...,
        on_missing: str = "raise",
        allow_surplus: bool = False,
        layout: object = None,
        dtype: object = None,
        threads: int | None = None,
        max_bytes: int | None = None,
    ) -> Self: ...
    @property
    def dtype(self) -> str: ...

@final
class Text:
    def __len__(self) -> int: ...
    def is_whole(self, options: Options) -> bool: ...

@final
class Document:
    @property
    def json(self) -> bytes: ...
    @property
    def event(self) -> str | None: ...
    def parse(self, read_tokens: bool) -> Any: ...
    def text(self, placeholder: bytes) -> Text: ...

@final
class BodyReader:
    def __new__(cls, options: Options, size_hint: int | None) -> Self: ...
    def feed(self, piece: Buffer) -> list[Document]: ...
    def finish(self) -> list[Document]: ...

@final
class Source:
    @staticmethod
    def places() -> dict[str, list[str]]: ...
    @staticmethod
    def from_text(field: str, text: str | Buffer | Text, options: Options) -> Source: ...
    @staticmethod
    def from_object(
        field: str, text: object, shape: object, dtype: object, encoding: object, start: object, padding: object
    ) -> Source: ...
    @staticmethod
    def from_raw(field: str, data: object, shape: object, dtype: object, start: object, padding: object) -> Source: ...
    @staticmethod
    def from_rows(field: str, rows: Rows) -> Source: ...
    @staticmethod
    def from_lists(field: str, rows: object, like: Source | None, options: Options) -> Source: ...
    @staticmethod
    def check_size(field: str, shape: object, options: Options) -> None: ...
    def renamed(self, field: str) -> Source: ...
    @property
    def field(self) -> str: ...
    @property
    def form(self) -> str: ...
    @property
    def shape(self) -> _Shape: ...
    @property
    def start(self) -> int: ...
    @property
    def padding(self) -> int: ...
    @property
    def wire_dtype(self) -> str: ...

@final
class Geometry:
    @staticmethod
    def packed(lengths: list[int], align: int, pad_to: int | None, multiple: int) -> Geometry: ...
    @staticmethod
    def stacked(lengths: list[int], pad_to: int | None, pads_left: bool) -> Geometry: ...
    @staticmethod
    def masked(lengths: list[int], mask: bytes, width: int) -> Geometry: ...
    @staticmethod
    def sharded(
        lengths: list[int],
        sharding: tuple[int, int, int, int, bool, int, bool],
        width: int | None,
        offsets: list[int] | None,
        pad_to: int | None,
        multiple: int,
    ) -> Geometry: ...
    def rows(self) -> int: ...
    def offsets(self, align: int) -> list[int]: ...
    def origins(self) -> OwnedBytes: ...
    def lay_out(self, tails: list[Any], width: int, padding: int) -> OwnedBytes: ...

@final
class BatchPlan:
    def __new__(
        cls,
        geometry: Geometry,
        sources: list[Source | tuple[Rows, ...]],
        token_ids: list[Any],
        *,
        layout: object,
        layers: list[int] | None,
        by_layer: bool,
        pad: str | None,
        fill_missing: bool,
        dtype: object,
    ) -> Self: ...
    def layers(self) -> int: ...
    def dtype(self) -> str: ...
    def allocate(self) -> OwnedBytes: ...
    def write(self, out: object) -> OwnedBytes: ...

@type_check_only
class _Findings(TypedDict):
    coverage: float
    problems: OwnedBytes

@type_check_only
class _Overlap(TypedDict):
    changed: int
    only_in_b: list[list[int]]
    other_in_b: list[list[int]]

@type_check_only
class _Differences(TypedDict):
    compared: int
    changed: int
    first_changed: int | None
    changed_per_layer: list[int]
    replaced: int
    routers: int

def count(value: object, name: str) -> int: ...
def register_errors(classes: dict[str, Any], advice: dict[str, str]) -> None: ...
def release_pool() -> int: ...
def decode(source: Source, options: Options) -> _Decoded: ...
def compose(prompt: Source | None, completion: Source | None, lengths: _Lengths, options: Options) -> _Decoded: ...
def decode_reply(source: Source, lengths: _Lengths, options: Options) -> _Decoded: ...
def join(parts: list[Source], num_tokens: int, options: Options) -> _Decoded: ...
def encode(source: Source, form: str, options: Options) -> tuple[str, _Shape, str]: ...
def check_ids(source: Source, options: Options) -> list[int]: ...
def check(source: Source, layout: object) -> _Findings: ...
def expert_load(source: Source, layout: object, wanted: bytes | None) -> OwnedBytes: ...
def compare(a: Source, b: Source, options: Options) -> _Overlap: ...
def diff(a: Source, b: Source, options: Options, wanted: bytes | None) -> _Differences: ...
def parse_json(body: bytes, routing_only: bool, guesses: list[Text] | None, options: Options) -> Any: ...
def is_routing_text(path: Sequence[str | None]) -> bool: ...
