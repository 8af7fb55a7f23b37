"""The encoding of the values that processes exchange: a JSON header, then raw array bytes.

    message = header size (8 bytes, little-endian) + header + array bytes + any padding

In the header, None, booleans, numbers and strings stand for themselves, and every other value is a
list that starts with a tag. A message is data only. Decoding imports nothing and runs no
constructor of a type that the message names: it looks the type up among the modules that are
already imported, checks it against the allow-list, and sets its fields.
"""

import dataclasses
import json
import math
import re
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import jax
import numpy as np

from physftm_jax.errors import InputError, NumericalError, PhysFTMError

_SIZE_BYTES = 8
_SEQUENCE_TYPES = {"list": list, "tuple": tuple}
_MAPPING_TYPES = {"dict": dict, "counter": Counter}
# An error is sent as the first of these of which it is an instance.
_ERROR_TYPES = {
    error_type.__name__: error_type
    for error_type in (InputError, NumericalError, PhysFTMError, KeyboardInterrupt)
}
# Booleans, numbers, dates and durations. These hold no pointers, unlike objects.
_DTYPE_PATTERN = re.compile(r"[<>|]([biufc]\d+|[mM]8(\[\w+\])?)")


def encode_message(value: Any) -> bytes:
    """Return the message for `value`, or raise `TypeError` if it holds an unsupported type.

    The supported types are JSON's scalars, NumPy and JAX arrays and scalars, lists, tuples, dicts,
    Counters, Paths, the errors of `_ERROR_TYPES`, and the types that `_is_record_type` accepts.
    """
    payload = bytearray()
    header = json.dumps(_encode_value(value, payload)).encode()
    return b"".join([len(header).to_bytes(_SIZE_BYTES, "little"), header, payload])


def decode_message(message: bytes | memoryview) -> Any:
    """Return the value of `message`, with NumPy arrays for JAX arrays, or raise `ValueError`."""
    view = memoryview(message)
    header_end = _SIZE_BYTES + int.from_bytes(view[:_SIZE_BYTES], "little")
    try:
        return _decode_value(
            json.loads(str(view[_SIZE_BYTES:header_end], "utf-8")), view[header_end:]
        )
    except (TypeError, LookupError, OverflowError, RecursionError) as error:
        raise ValueError(f"malformed header: {error!r}") from error


def _encode_value(value: Any, payload: bytearray) -> Any:
    """Return the header node of `value`, and append its array bytes to `payload`."""
    value_type = type(value)
    if isinstance(value, str) or value_type in (type(None), bool, int, float):
        return value
    if value_type is np.ndarray or isinstance(value, np.generic | jax.Array):
        array, offset = np.asarray(value), len(payload)
        if not _DTYPE_PATTERN.fullmatch(array.dtype.str):
            raise TypeError(f"An array of dtype {array.dtype} cannot be sent to another process.")
        payload += array.tobytes()
        tag = "scalar" if isinstance(value, np.generic) else "array"
        return [tag, array.dtype.str, array.shape, offset]
    if isinstance(value, Path):
        return ["path", str(value)]
    for name, error_type in _ERROR_TYPES.items():
        if isinstance(value, error_type):
            return ["error", name, str(value)]
    for tag, sequence_type in _SEQUENCE_TYPES.items():
        if value_type is sequence_type:
            return [tag, [_encode_value(item, payload) for item in value]]
    for tag, mapping_type in _MAPPING_TYPES.items():
        if value_type is mapping_type:
            return [
                tag,
                _encode_value([*value], payload),
                _encode_value([*value.values()], payload),
            ]
    if _is_record_type(value_type):
        fields = {
            name: _encode_value(getattr(value, name), payload)
            for name in _get_field_names(value_type)
        }
        return ["record", value_type.__module__, value_type.__qualname__, fields]
    raise TypeError(f"A value of type {value_type.__qualname__} cannot be sent to another process.")


def _decode_value(node: Any, payload: memoryview) -> Any:
    match node:
        case None | bool() | int() | float() | str():
            return node
        case ["array" | "scalar" as tag, str(dtype), list(shape), int(offset)]:
            array = _decode_array(dtype, shape, offset, payload)
            return array[()] if tag == "scalar" else array
        case ["path", str(path)]:
            return Path(path)
        case ["error", str(name), str(text)] if name in _ERROR_TYPES:
            return _ERROR_TYPES[name](text)
        case [str(tag), list(items)] if tag in _SEQUENCE_TYPES:
            return _SEQUENCE_TYPES[tag](_decode_value(item, payload) for item in items)
        case [str(tag), ["list", _] as keys, ["list", _] as values] if tag in _MAPPING_TYPES:
            pairs = zip(_decode_value(keys, payload), _decode_value(values, payload), strict=True)
            return _MAPPING_TYPES[tag](dict(pairs))
        case ["record", str(module_name), str(type_name), dict(fields)]:
            return _decode_record(module_name, type_name, fields, payload)
    raise ValueError(f"unknown header node {str(node)[:60]}")


def _decode_array(dtype: str, shape: list[Any], offset: int, payload: memoryview) -> np.ndarray:
    if not _DTYPE_PATTERN.fullmatch(dtype):
        raise ValueError(f"dtype {dtype!r} is not allowed")
    if not all(isinstance(length, int) and length >= 0 for length in shape):
        raise ValueError(f"shape {shape} is invalid")
    # The copy is aligned and writable, and does not keep the whole message alive.
    return np.frombuffer(payload, dtype, math.prod(shape), offset).reshape(shape).copy()


def _decode_record(
    module_name: str, type_name: str, fields: dict[str, Any], payload: memoryview
) -> Any:
    record_type = _find_imported_type(module_name, type_name)
    if record_type is None or not _is_record_type(record_type):
        raise ValueError(f"type {module_name}.{type_name} is not allowed")
    if tuple(fields) != _get_field_names(record_type):
        raise ValueError(f"type {type_name} does not have the fields {list(fields)}")
    values = {name: _decode_value(node, payload) for name, node in fields.items()}
    if issubclass(record_type, tuple):
        return tuple.__new__(record_type, values.values())
    record: Any = object.__new__(record_type)
    for name, value in values.items():
        object.__setattr__(record, name, value)
    return record


def _find_imported_type(module_name: str, type_name: str) -> type | None:
    if (
        module_name.partition(".")[0] not in ("physftm_jax", "optax")
        or module_name not in sys.modules
    ):
        return None
    # `getattr` could trigger a lazy import.
    candidate = vars(sys.modules[module_name]).get(type_name)
    return candidate if isinstance(candidate, type) else None


def _is_record_type(value_type: type) -> bool:
    """Return whether this is one of our NamedTuples or dataclasses, or an optax state."""
    if _find_imported_type(value_type.__module__, value_type.__qualname__) is not value_type:
        return False
    if issubclass(value_type, tuple):
        return hasattr(value_type, "_fields")
    return value_type.__module__.startswith("physftm_jax.") and dataclasses.is_dataclass(value_type)


def _get_field_names(record_type: Any) -> tuple[str, ...]:
    if issubclass(record_type, tuple):
        return record_type._fields
    return tuple(field.name for field in dataclasses.fields(record_type))
