"""The encoding of the values that processes exchange."""

import json
import pickle
import sys
from collections import Counter, namedtuple
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import physftm_jax as pf
from helpers import make_axes
from physftm_jax.messages import decode_message, encode_message
from physftm_jax.training.progress import Progress


def round_trip(value):
    return decode_message(encode_message(value) + bytes(13))


def make_message(header, payload=b""):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + payload


@pytest.mark.parametrize(
    "value",
    [
        [None, True, 2**70, -0.0, float("inf"), float("nan"), "海温\udce9", ("list", [])],
        {1: {(2, "a"): ()}, "counts": Counter(land=2), "path": Path("SST [2020]/model")},
        [np.float32(0.1), np.float64(0.1), np.int8(3), np.True_, np.datetime64("2020-01-02")],
        [pf.InputError("a"), pf.NumericalError("b"), pf.PhysFTMError("c")],
        Progress(1, make_axes([3]), None, 0, 0.1),
    ],
)
def test_values_and_types_round_trip(value):
    assert repr(round_trip(value)) == repr(value)


@pytest.mark.parametrize("dtype", ["?", "u1", ">i4", "f2", "f8", "c8", "M8[ns]", "m8[s]"])
def test_arrays_round_trip_writable(dtype):
    array = np.arange(24).reshape(2, 3, 4).astype(dtype)
    arrays = [array.T, array[:, ::2], array[:0], array[1, 1, 1, ...]]
    for actual, expected in zip(round_trip(arrays), arrays, strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
        assert isinstance(actual, np.ndarray) and actual.flags.writeable


def test_pytrees_with_layouts_and_optimizer_states_round_trip():
    observations = pf.pack_rows([np.linspace(0, 1, 3)], np.ones((3, 1, 2), "f4"))
    tree = observations, optax.adamw(1.0, mask={"a": True}).init({"a": jnp.ones(2)})
    assert jax.tree.structure(round_trip(tree)) == jax.tree.structure(tree)
    jax.tree.map(np.testing.assert_array_equal, round_trip(tree), tree)


def test_an_error_subclass_arrives_as_its_public_base():
    class CustomError(pf.InputError):
        pass

    error, interrupt = round_trip([CustomError("cause"), KeyboardInterrupt()])
    assert (repr(error), type(interrupt)) == ("InputError('cause')", KeyboardInterrupt)


@pytest.mark.parametrize(
    "value", [print, np.array([None]), np.ma.masked_all(2), namedtuple("Foreign", "x")(1)]
)
def test_other_types_cannot_be_encoded(value):
    with pytest.raises(TypeError, match="cannot be sent"):
        encode_message([value])


@pytest.mark.parametrize(
    "message",
    [
        pickle.dumps([1, 2]),
        make_message(["record", "this", "s", {}]),
        make_message(["record", "physftm_jax.__main__", "main", {}]),
        make_message(["record", "physftm_jax", "train", {}]),
        make_message(["record", "physftm_jax.messages", "Path", {}]),
        make_message(["record", "physftm_jax.errors", "InputError", {}]),
        make_message(["record", Progress.__module__, "Progress", {"__class__": 1}]),
        make_message(["error", "SystemExit", ""]),
        make_message(["array", "|O", [1], 0], bytes(8)),
        make_message(["array", "<f8", [2], 0], bytes(8)),
        make_message(["array", "<f8", [-1], 0], bytes(8)),
        make_message(["dict", ["list", [["list", []]]], ["list", [1]]]),
    ],
)
def test_an_invalid_message_raises_and_imports_nothing(message):
    module_names = set(sys.modules)
    with pytest.raises(ValueError):
        decode_message(message)
    assert set(sys.modules) == module_names
