"""A session on a decoder of the model builder's form, and what its inputs and outputs mean."""

import gpurt
from gpurt.llm.engine.carried import carried_tensors
from gpurt.llm.errors import ModelError
from gpurt.llm.files import JsonConfig
from gpurt.llm.sampler import SAMPLER_INPUTS

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_PAGED_INPUTS = {"input_ids", "cumulative_sequence_lengths", "past_sequence_lengths", "block_table"}
_SLOT_INPUTS = {"input_ids", "attention_mask"}
_OPTIONAL_INPUTS = {"position_ids", "attention_metadata", "block_table_windowed", "logits_indices"}


class DecoderSession:
    """A decoder's session, checked to have a signature that a runner can drive."""

    def __init__(self, session: gpurt.InferenceSession, config: JsonConfig, value_layout: str) -> None:
        """`config` is the model's genai_config.json, and `value_layout` that of a cache without pages."""
        path, decoder = config.path.parent, config.section("model").section("decoder")
        self.session = session
        self.provider: str = session.get_providers()[0]
        self.device = "cuda" if self.provider == CUDA else "cpu"
        self.inputs = {arg.name: arg for arg in session.get_inputs()}
        self.is_paged = "block_table" in self.inputs
        if not (self.is_paged or config.section("search").get("past_present_share_buffer", bool, True)):
            cure = "build it with `-p fp16 -e cuda`, `-p fp32 -e cpu` or `-p int4`"
            raise ModelError(f"{path} was built without a cache that it can update in place; {cure}")
        self.carried = carried_tensors(
            session.get_inputs(), decoder, "paged" if self.is_paged else value_layout
        )
        self.has_states = any(tensor.is_state for tensor in self.carried)
        self.block_size = config.section("engine").section("dynamic_batching").get("block_size", int, 0)
        """The tokens in a block, if the model was built for a paged KV cache."""
        self.window = decoder.section("sliding_window").get("window_size", int, 0)

        outputs = {arg.name: arg for arg in session.get_outputs()}
        lacking = {tensor.present for tensor in self.carried} - outputs.keys()
        if lacking or not self.carried:
            what = repr(min(lacking)) if lacking else "a cache"
            raise ModelError(f"{path} is not a text decoder of the builder's form: it lacks {what}")
        declared = outputs["logits"].shape[-1]
        self.vocab_size = (
            declared if isinstance(declared, int) else config.section("model").get("vocab_size", int)
        )
        others = self.inputs.keys() - {tensor.past for tensor in self.carried} - _OPTIONAL_INPUTS
        others -= SAMPLER_INPUTS
        if others != (expected := _PAGED_INPUTS if self.is_paged else _SLOT_INPUTS):
            raise ModelError(f"{path} takes {sorted(others)}, not just {sorted(expected)}")
        if self.is_paged and self.has_states:
            raise ModelError(f"{path} has recurrent states; build it without use_paged_attention")
