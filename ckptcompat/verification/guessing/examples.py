"""The inputs that a model describes itself: by an example, or by its library's config."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise, product
from typing import Any

import torch
from torch import nn

from ckptcompat.verification.guessing.layers import as_sides
from ckptcompat.verification.guessing.parameters import parameters_of, wrapped_by
from ckptcompat.verification.guessing.sketch import (
    ROWS,
    STEPS,
    USUAL_STEPS,
    Argument,
    Length,
    Shape,
    Sketch,
    floats,
    integers,
)
from ckptcompat.verification.passes import MODEL_ERRORS

# A larger image is tried only if the model refuses this, since attention grows with its fourth power.
_AFFORDABLE = 224
# Half a second at the usual rate, which gives more frames than the masks of training need.
_SAMPLES = 8000
_Named = dict[str, Any]


def stated_inputs(model: nn.Module) -> list[Sketch]:
    """The likeliest first. They are only tried, so a config that no longer fits the model does no harm."""
    found: list[Sketch] = []
    names = [parameter.name for parameter in parameters_of(model)]
    inner: nn.Module | None = model
    while inner is not None:
        libraries = {kind.__module__.partition(".")[0] for kind in type(inner).__mro__}
        sources = [_example(inner), _timm(inner)]
        sources += [_transformers(inner)] * ("transformers" in libraries)
        sources += [_diffusers(inner)] * ("diffusers" in libraries)
        for source in sources:
            with suppress(
                *MODEL_ERRORS
            ):  # Each attribute may be a property, or be something else by that name.
                for sketch in source:
                    found.append(sketch if inner is model else _through_wrapper(sketch, names))
        inner = wrapped_by(inner)
    return found


def _through_wrapper(sketch: Sketch, names: list[str]) -> Sketch:
    """A wrapper with names of its own is given the arguments in their order."""
    if not sketch.arguments or sketch.arguments[0].name in names:
        return sketch
    renamed = (
        Argument(name, argument.value) for name, argument in zip(names, sketch.arguments, strict=False)
    )
    return replace(sketch, arguments=tuple(renamed))


def _by_keyword(values: _Named) -> Sketch:
    return Sketch(tuple(Argument(name, value, is_keyword=True) for name, value in values.items()))


def _by_position(model: nn.Module, *values: Any) -> Sketch:
    names = [parameter.name for parameter in parameters_of(model)] + ["input"] * len(values)
    return Sketch(tuple(map(Argument, names, values)))


def _example(model: nn.Module) -> Iterator[Sketch]:
    """Lightning's name for it. Only its shapes are kept, with the rows in each place that they may have."""
    example: Any = getattr(model, "example_input_array", None)
    if example is None:
        return
    for dim in (0, 1, None):
        if isinstance(example, Mapping):
            yield _by_keyword({name: _like(value, dim) for name, value in example.items()})
        else:
            yield _by_position(model, *_like(example if isinstance(example, tuple) else (example,), dim))


def _like(value: Any, dim: int | None) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_like(item, dim) for item in value)
    if isinstance(value, torch.Tensor) and value.dim() and value.numel():
        lengths: tuple[Length, ...] = tuple(
            ROWS if at == dim else length for at, length in enumerate(value.shape)
        )
        if value.is_floating_point():
            return Shape(lengths, "", (1, 1) if bool((value == 1).all()) and value.dim() < 3 else None)
        dtype = str(value.dtype).removeprefix("torch.")
        if value.is_complex():
            return Shape(lengths, dtype)
        low, high = int(value.min()), int(value.max())
        # Zeros only stand in for tokens.
        return Shape(lengths, dtype, (low, high) if low or high or dtype == "bool" else None)
    value = value.item() if isinstance(value, torch.Tensor) else value
    if type(value) not in (type(None), bool, int, float):
        raise TypeError(value)
    return value


def _images(channels: int, size: Any) -> list[Shape]:
    height, width = as_sides(size) or (_AFFORDABLE, _AFFORDABLE)
    sizes = [(_AFFORDABLE, _AFFORDABLE)] * (height * width > _AFFORDABLE**2) + [(height, width)]
    return [floats(ROWS, channels, *sides) for sides in sizes]


def _timm(model: nn.Module) -> Iterator[Sketch]:
    if config := vars(model).get("pretrained_cfg") or vars(model).get("default_cfg"):
        for image in _images(config["input_size"][0], config["input_size"]):
            yield _by_position(model, image)


def _setting(config: Any, *names: str) -> Any:
    return next((value for name in names if (value := getattr(config, name, None)) is not None), None)


def _part(config: Any, *names: str) -> Any:
    return _setting(config, *names) or config


def _transformers(model: Any) -> Iterator[Sketch]:
    config, names = model.config, {parameter.name for parameter in parameters_of(model)}
    main = model.main_input_name if isinstance(model.main_input_name, str) else model.main_input_name[0]
    text = _part(config, "text_config")
    choices: dict[str, list[Any]] = {
        "input_ids": _tokens(text),
        "pixel_values": _pixels(_part(config, "vision_config", "encoder", "backbone_config")),
        "input_features": _spectra(_part(config, "audio_config", "encoder")),
        "input_values": _sounds(config),
    }
    if type(model).__name__.endswith("ForMultipleChoice"):
        choices["input_ids"] = [replace(x, lengths=(ROWS, 2, STEPS)) for x in choices["input_ids"]]
    choices = {name: values for name, values in choices.items() if name in names}
    longest = _setting(text, "max_target_positions", "max_position_embeddings")
    longest = longest if longest and longest > 0 else None
    more: _Named = {}
    if ("decoder_input_ids" in names and "input_ids" not in names) or _needs_decoder_ids(config, names):
        more["decoder_input_ids"] = _tokens(_part(config, "decoder", "text_config"))[0]
    if "use_cache" in names and more:
        more["use_cache"] = False  # It only serves generation, and DataParallel cannot gather this kind.
    # All towers at once, as CLIP needs. One that wants an image's place marked in the text gets text alone.
    groups = [list(choices)] * (len(choices) > 1) + [
        [name] for name in sorted(choices, key=lambda x: x != main)
    ]
    for group in groups:
        for chosen in product(*(choices[name] for name in group)):
            values = dict(zip(group, chosen, strict=True))
            yield replace(_by_keyword(values | more), steps=min(USUAL_STEPS, longest or USUAL_STEPS))


def _needs_decoder_ids(config: Any, names: set[str]) -> bool:
    return "decoder_input_ids" in names and bool(getattr(config, "is_encoder_decoder", True))


def _tokens(config: Any) -> list[Shape]:
    """The longest run of ids with no special meaning. Then the end of a text, at which some heads read."""
    if not (size := _setting(config, "vocab_size")):
        return [integers(ROWS, STEPS)]
    settings = (value for name, value in vars(config).items() if name.endswith(("token_id", "token_index")))
    special = sorted({-1, size, *(value for value in settings if type(value) is int and 0 <= value < size)})
    low, high = max(pairwise(special), key=lambda pair: pair[1] - pair[0])
    ends = [end] if type(end := _setting(config, "eos_token_id")) is int else []
    return [integers(ROWS, STEPS, bounds=bounds) for bounds in [(low + 1, high - 1), *((x, x) for x in ends)]]


def _pixels(config: Any) -> list[Shape]:
    images = _images(_setting(config, "num_channels") or 3, _setting(config, "image_size"))
    frames = _setting(config, "num_frames")
    return [floats(ROWS, frames, *image.lengths[1:]) for image in images] if frames else images


def _spectra(config: Any) -> list[Shape]:
    bins = _setting(config, "num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim") or 80
    whole = 2 * (_setting(config, "max_source_positions") or 32)
    return [floats(ROWS, bins, whole), floats(ROWS, 64, bins)]


def _sounds(config: Any) -> list[Shape]:
    bins, frames = _setting(config, "num_mel_bins"), _setting(config, "max_length")
    spectra = [floats(ROWS, frames, bins)] if bins and frames else []
    return [*spectra, floats(ROWS, _SAMPLES), floats(ROWS, _setting(config, "audio_channels") or 1, _SAMPLES)]


def _diffusers(model: Any) -> Iterator[Sketch]:
    config, parameters = model.config, parameters_of(model)
    names = [parameter.name for parameter in parameters]
    values: _Named = {
        name: integers(ROWS, bounds=(0, 999)) for name in ("timestep", "timesteps") if name in names
    }
    width = _setting(
        config, "encoder_hid_dim", "caption_channels", "joint_attention_dim", "cross_attention_dim"
    )
    if width and "encoder_hidden_states" in names:
        values["encoder_hidden_states"] = floats(ROWS, STEPS, width if isinstance(width, int) else width[0])
    if (width := _setting(config, "pooled_projection_dim")) and "pooled_projections" in names:
        values["pooled_projections"] = floats(ROWS, width)
    if (
        _setting(config, "num_class_embeds", "num_embeds_ada_norm", "class_embed_type")
        and "class_labels" in names
    ):
        values["class_labels"] = integers(ROWS)
    channels, size = _setting(config, "in_channels") or 3, _setting(config, "sample_size")
    height, width = as_sides(size) or (32, 32)
    extents = [(32, 32)] * (height * width > 32**2) + [(height, width)]
    if "1D" in type(model).__name__:
        extents = [(256,), (size or 256,)]  # type: ignore[list-item]
    for extent in [*extents, (4, 16, 16)]:
        if "controlnet_cond" in names:
            scale = 2 ** (len(config.conditioning_embedding_out_channels) - 1)
            values["controlnet_cond"] = floats(
                ROWS, config.conditioning_channels, *(scale * x for x in extent)
            )
        first = Argument(names[0], floats(ROWS, channels, *extent))
        yield Sketch((first, *_by_keyword(values).arguments))
