"""Saving and loading models. docs/model-format.md describes the directory."""

import hashlib
import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from physftm_jax import devices
from physftm_jax.basis.axes import Axis
from physftm_jax.basis.factors import Factor
from physftm_jax.basis.kernels import Kernel
from physftm_jax.basis.sphere import Sphere
from physftm_jax.errors import InputError
from physftm_jax.inference.learned import LearnedModel, Maps
from physftm_jax.inference.model import Channel, Model
from physftm_jax.io import model_format, outputs
from physftm_jax.io.arrays import (
    CorruptDataError,
    read_arrays,
    translate_read_back_errors,
    write_arrays,
)
from physftm_jax.io.model_format import FORMAT_VERSION, decode_attributes, encode_attributes
from physftm_jax.physics.laws import Law
from physftm_jax.settings import make_settings
from physftm_jax.solve.covariance import Covariance

MANIFEST = "physftm.json"
ENTRIES = frozenset({MANIFEST, "arrays"})


AnyModel = Model | LearnedModel


def save(model: AnyModel, path: outputs.PathLike, *, overwrite: bool = False) -> None:
    """Write `model` to the directory `path`, atomically and after reading the copy back."""
    manifest, arrays = _encode_model(model)
    with (
        devices.alone(),
        outputs.reserve_output(path, overwrite, entries=ENTRIES, reentrant=True) as output_path,
    ):
        assert output_path is not None
        with (
            outputs.write_atomically(output_path) as directory,
            translate_read_back_errors(output_path),
        ):
            directory.mkdir()
            manifest["checksums"] = {
                "manifest": _compute_manifest_checksum(manifest),
                "arrays": write_arrays(directory / "arrays", arrays),
            }
            outputs.write_json(directory / MANIFEST, manifest)
            _read_model(directory)


def load(path: outputs.PathLike) -> AnyModel:
    """Read a model that `save` or `physftm train` wrote."""
    directory = outputs.expand_path(path).resolve()
    if not directory.exists():
        outputs.recover_output(directory)
    if not (directory / MANIFEST).is_file():
        problem = "is not a model" if directory.exists() else "does not exist"
        raise InputError(f"{path} {problem}; give the directory that `physftm train` wrote.")
    try:
        return _read_model(directory)
    except CorruptDataError as error:
        raise InputError(
            f"The model {path} is damaged: {error}; copy the whole directory again, or delete it "
            "and train again."
        ) from error


def _read_model(directory: Path) -> AnyModel:
    try:
        manifest = outputs.read_json(directory / MANIFEST)
        if manifest["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"{directory} has model format {manifest['format_version']}, and this release "
                f"reads format {FORMAT_VERSION}; upgrade physftm_jax."
            )
        checksums = manifest.pop("checksums", None)
        if checksums is not None and checksums["manifest"] != _compute_manifest_checksum(manifest):
            raise CorruptDataError(f"{MANIFEST} does not match its checksum")
        arrays = read_arrays(directory / "arrays", checksums and checksums["arrays"])
        return _decode_model(manifest, arrays)
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise CorruptDataError(f"{MANIFEST} is invalid ({type(error).__name__})") from error


def _compute_manifest_checksum(manifest: dict[str, Any]) -> str:
    """Return a SHA-256 that depends on neither the key order nor the whitespace of the file."""
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def _encode_model(model: AnyModel) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the manifest and the arrays of `model`."""
    method_manifest, arrays = (
        _encode_paper_model(model) if isinstance(model, Model) else _encode_default_model(model)
    )
    manifest = {
        "format_version": FORMAT_VERSION,
        "method": model.method,
        "channels": [
            encode_attributes(channel, model_format.CHANNEL_KEYS) for channel in model.channels
        ],
        "settings": {
            key: getattr(model.settings, key) for key in model_format.SETTINGS_KEYS[model.method]
        },
        "equation": model.law and encode_attributes(model.law, model_format.EQUATION_KEYS),
        **method_manifest,
        "axes": [encode_attributes(axis, model_format.AXIS_KEYS) for axis in model.axes],
    }
    arrays |= {"frame_times": model.frame_times, "domain": model.domain, "forcing": model.forcing}
    return manifest, {key: tree for key, tree in arrays.items() if jax.tree.leaves(tree)}


def _encode_paper_model(model: Model) -> tuple[dict[str, Any], dict[str, Any]]:
    manifest = {"kernels": [factor.kernel.family for factor in model.factors]}
    factors = {
        str(index): {
            "length_scale": factor.kernel.length_scale,
            "nodes": factor.nodes,
            "coefficients": factor.coefficients,
        }
        for index, factor in enumerate(model.factors)
    }
    return manifest, {
        "factors": factors,
        "mean_cores": model.mean_cores,
        "correction": model.correction,
    }


def _encode_default_model(model: LearnedModel) -> tuple[dict[str, Any], dict[str, Any]]:
    manifest = encode_attributes(model, model_format.DEFAULT_MODEL_KEYS)
    covariance = encode_attributes(model.covariance, model_format.COVARIANCE_KEYS)
    manifest["covariance"] = {key: np.asarray(value).tolist() for key, value in covariance.items()}
    manifest["sphere"] = model.covariance.sphere and encode_attributes(
        model.covariance.sphere, model_format.SPHERE_KEYS
    )
    mean, features, patterns = model.maps
    return manifest, {
        "mean": mean,
        "features": features if features.size else None,
        "patterns": {str(index): eofs for index, eofs in enumerate(patterns)},
        "history": model.history,
    }


def _decode_model(manifest: dict[str, Any], arrays: dict[str, Any]) -> AnyModel:
    common_fields = {
        "axes": tuple(
            Axis(**decode_attributes(entry, model_format.AXIS_KEYS)) for entry in manifest["axes"]
        ),
        "channels": tuple(
            Channel(**decode_attributes(entry, model_format.CHANNEL_KEYS))
            for entry in manifest["channels"]
        ),
        "frame_times": arrays["frame_times"],
        "settings": make_settings(manifest["method"], **manifest["settings"]),
        "domain": arrays.get("domain"),
        "law": Law(**decode_attributes(manifest["equation"], model_format.EQUATION_KEYS))
        if manifest.get("equation")
        else None,
        "forcing": arrays.get("forcing"),
    }
    decode = _decode_paper_model if manifest["method"] == "paper" else _decode_default_model
    return decode(manifest, arrays, common_fields)


def _decode_default_model(
    manifest: dict[str, Any], arrays: dict[str, Any], common_fields: dict[str, Any]
) -> LearnedModel:
    dtype, mean = jax.dtypes.canonicalize_dtype(float), arrays["mean"]
    patterns = arrays.get("patterns", {})
    maps = Maps(
        mean,
        arrays.get("features", mean[..., :0]),
        tuple(patterns[str(index)] for index in range(len(patterns))),
    )
    covariance = decode_attributes(manifest["covariance"], model_format.COVARIANCE_KEYS)
    return LearnedModel(
        **common_fields,
        **decode_attributes(manifest, model_format.DEFAULT_MODEL_KEYS),
        covariance=Covariance(
            **{name: np.array(value, dtype) for name, value in covariance.items()},
            boundaries=tuple(axis.boundary for axis in common_fields["axes"]),
            sphere=Sphere(**decode_attributes(manifest["sphere"], model_format.SPHERE_KEYS))
            if manifest.get("sphere")
            else None,
        ),
        maps=jax.tree.map(lambda array: array.astype(dtype), maps),
        history=arrays.get("history"),
    )


def _decode_paper_model(
    manifest: dict[str, Any], arrays: dict[str, Any], common_fields: dict[str, Any]
) -> Model:
    factors = []
    for index, (axis, family) in enumerate(
        zip(common_fields["axes"], manifest["kernels"], strict=True)
    ):
        factor_arrays = jax.tree.map(jnp.asarray, arrays["factors"][str(index)])
        kernel = Kernel(factor_arrays["length_scale"], family, axis.boundary)
        factors.append(Factor(kernel, factor_arrays["nodes"], factor_arrays["coefficients"]))
    return Model(
        **common_fields,
        factors=tuple(factors),
        mean_cores=jnp.asarray(arrays["mean_cores"]),
        correction=jax.tree.map(jnp.asarray, arrays.get("correction")),
    )
