"""Which tokenizer class transformers' `AutoTokenizer` gives a language model."""

from gpurt.llm.errors import ModelError
from gpurt.llm.files import JsonConfig, ModelFiles
from gpurt.llm.tokenizer_classes import CLASSES, TokenizerClass


def _by_model_type(**model_types: str) -> dict[str, str]:
    return {model_type: name for name, listed in model_types.items() for model_type in listed.split()}


# For files that name no class.
_DEFAULT_CLASSES = _by_model_type(
    BioGpt="biogpt",
    Cohere="cohere cohere2",
    CpmAnt="cpmant",
    CTRL="ctrl",
    Ergo="ergo",
    Gemma="gemma gemma2 gemma3 gemma3_text gemma3n gemma3n_text recurrent_gemma zaya",
    GPT2="codegen dbrx emu3 gpt2 gpt_neo gptj jais2 opt phi starcoder2",
    GPTNeoX="falcon_mamba gpt_neox mamba mamba2 mpt olmo olmoe rwkv xlstm",
    GPTNeoXJapanese="gpt_neox_japanese",
    OpenAIGPT="openai-gpt",
    Qwen2="dots3_note moss_transcribe_diarize qwen2_5_vl qwen2_moe qwen2_vl qwen3 qwen3_moe qwen3_next "
    "qwen3_vl qwen3_vl_moe",
    Qwen3_5="qwen3_5_text qwen4 qwen4_moe qwen4_moe_text qwen4_text",
    XGLM="xglm",
)
# These overrule the class that the files name.
_IMPOSED_CLASSES = _by_model_type(Qwen2="qwen2", Qwen3_5="qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen4_exp")
# These overrule it too, and take tokenizer.json as it stands.
_CLASSLESS_MODEL_TYPES = """
    arctic beam chatlm ernie4_5 ernie4_5_moe flex_olmo fuyu glm glm4 glm4_moe glm4_moe_lite got_ocr2
    gpt_bigcode granite granitemoe granitemoehybrid granitemoeshared hyperclovax internlm2 internlm3
    iquestcoder jamba kimi_linear mimo_v2_flash minicpm3 minimax_m2 ministral ministral3 mistral mistral3
    mixtral modernbert-decoder nemotron olmo2 olmo3 olmo_hybrid persimmon phi3 phi3_v phimoe stablelm
"""
# Other classes with a pipeline of their own. Most were made for encoders, but a decoder may borrow one.
_UNSUPPORTED_CLASSES = """
    Albert Bart Bert BertJapanese BigBird BioGpt Blenderbot BlenderbotSmall Camembert CpmAnt CTRL Deberta
    DebertaV2 GPTNeoXJapanese GPTSw3 Marian MBart Mvp OpenAIGPT Pegasus PLBart ProphetNet Reformer RemBert
    Roberta RoCBert RoFormer T5 Whisper XGLM XLM XLMRoberta XLNet
"""


def tokenizer_class(files: ModelFiles, is_byte_level: bool) -> TokenizerClass | None:
    """Returns the class that transformers would use, or None if it takes `tokenizer.json` as it is."""
    model, config = files.config("config.json"), files.config("tokenizer_config.json")
    model_type = model.get("model_type", str, "")
    model_type = model_type or files.config("genai_config.json").section("model").get("type", str, "")
    declared = config.get("tokenizer_class", str, "") or model.get("tokenizer_class", str, "")
    name = declared.removesuffix("Fast").removesuffix("Tokenizer")
    if not (declared and _offers_own_code(config)):
        if model_type in _CLASSLESS_MODEL_TYPES.split():
            return None
        name = _IMPOSED_CLASSES.get(model_type, name or _DEFAULT_CLASSES.get(model_type, ""))
    if name in _UNSUPPORTED_CLASSES.split():
        raise ModelError(
            f"{files.name} uses {name}Tokenizer, whose token ids gpurt cannot reproduce. "
            "To take tokenizer.json as it stands, set tokenizer_class to TokenizersBackend in its config"
        )
    return None if name == "Llama" and is_byte_level else CLASSES.get(name)


def _offers_own_code(config: JsonConfig) -> bool:
    """Returns whether `auto_map` names a tokenizer. transformers then trusts the declared class."""
    offered = config.values.get("auto_map")
    return bool(offered.get("AutoTokenizer") if isinstance(offered, dict) else offered)
