"""Valid settings for a model that holds a search node, such as BeamSearch, for tools that make up inputs.

The inputs are known by the names that onnxruntime's converters give them.
"""

from collections.abc import Mapping, Sequence

_NEW_TOKENS = 8
_PLAIN = {
    "min_length": 0,
    "num_beams": 4,
    "num_return_sequences": 1,
    "length_penalty": 1,
    "repetition_penalty": 1,
    "temperature": 1,
    "logits_processor": 0,
}


def plain_search_settings(shapes: Mapping[str, Sequence[int]]) -> dict[str, float]:
    """Returns a value for each of a model's inputs that is a search's setting, given all their shapes."""
    if "max_length" not in shapes:
        return {}
    prompts = (shapes.get(name, ()) for name in ("decoder_input_ids", "input_ids"))
    prompt_length = next((shape[1] for shape in prompts if len(shape) == 2), 1)
    settings = _PLAIN | {"max_length": prompt_length + _NEW_TOKENS}
    return {name: value for name, value in settings.items() if name in shapes}
