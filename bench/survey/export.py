"""Exports a PyTorch module with seeded weights, and saves inputs of several sizes beside it."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

Feeds = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Recipe:
    """How to build a model and its inputs. An axis is dynamic if `small` and `large` differ in it."""

    build: Callable[[], torch.nn.Module]
    feeds: Callable[..., Feeds]
    small: tuple[int, ...]  # the arguments of `feeds`
    large: tuple[int, ...]
    outputs: tuple[str, ...] = ()  # the fields to keep, of a transformers model's result
    dynamo: bool = False
    step: int = 1  # of the sizes that the model accepts, apart from smaller ones such as the batch


class _Positional(torch.nn.Module):
    """Gives a model the signature that exporters need: tensors in, tensors out."""

    def __init__(self, model, inputs, outputs):
        super().__init__()
        self.model, self.inputs, self.outputs = model, inputs, outputs

    def forward(self, *tensors):
        result = self.model(**dict(zip(self.inputs, tensors, strict=True)))
        return tuple(result[name] for name in self.outputs) or result


def _seeded(recipe):
    torch.manual_seed(0)
    model = recipe.build().eval()
    for name, parameter in model.named_parameters():
        # Constant parameters hide mistakes, and the exporters would merge or drop them.
        if parameter.numel() > 1 and parameter.min() == parameter.max() and "codebook" not in name:
            parameter.data += torch.randn_like(parameter) / 50
    return model


def _sizes(recipe):
    """Returns the arguments of each input: the small, five that approach the large, and the large."""
    small, large = np.array(recipe.small), np.array(recipe.large)
    steps = np.where(small >= recipe.step, recipe.step, 1)
    between = (large - (large - small) * sixteenths // 16 // steps * steps for sixteenths in range(5, 0, -1))
    return [each.tolist() for each in (small, *between, large)]


def export(recipe, folder):
    """Writes `model.onnx`, and its inputs from `input0.npz` on."""
    model, runs = _seeded(recipe), [recipe.feeds(*sizes) for sizes in _sizes(recipe)]
    for index, feeds in enumerate(runs):
        np.savez(folder / f"input{index}", **{name: tensor.numpy() for name, tensor in feeds.items()})
    small, large = runs[0], runs[-1]
    axes = {
        name: np.flatnonzero(np.subtract(x.shape, large[name].shape)).tolist() for name, x in small.items()
    }
    # torch.export takes a size of 1 for a constant.
    example = tuple(
        recipe.feeds(*(min(b, max(a, 2)) for a, b in zip(recipe.small, recipe.large, strict=True))).values()
    )
    module = _Positional(model, list(small), recipe.outputs).eval()
    if recipe.dynamo:
        shapes = tuple(dict.fromkeys(each, torch.export.Dim.AUTO) for each in axes.values())
        options = {"dynamic_shapes": (shapes,), "external_data": False, "verbose": False}
    else:
        named = {name: {axis: f"{name}_{axis}" for axis in each} for name, each in axes.items()}
        options = {"dynamic_axes": named, "opset_version": 17}
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        path = folder / "model.onnx"
        torch.onnx.export(module, example, path, input_names=list(small), dynamo=recipe.dynamo, **options)
