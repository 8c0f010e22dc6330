"""Notices a config entry that was surely meant for gpurt, but would be ignored like onnxruntime's own."""

from gpurt.wording import closest

_FLAGS = (
    "ep.context_embed_mode",
    "ep.context_enable",
    "ep.enable_weightless",
    "ep.share_ep_contexts",
    "ep.stop_share_ep_contexts",
    "session.compile_only",
    "session.disable_cpu_ep_fallback",
    "session.disable_model_compile",
    "session.dry_run",
    "session.fail_on_suboptimal_compiled_model",
    "session.map_weight_files",
    "session.paged_kv_cache_optional",
    "session.record_ep_graph_assignment_info",
)
KEYS = (
    *_FLAGS,
    "ep.context_file_path",
    "ep.context_model_external_initializers_file_name",
    "ep.context_node_name_prefix",
    "ep.context_source_model_path",
    "ep.cuda.gpu_mem_limit",
    "ep.cuda.tuning",
    "ep.cuda.tuning_file",
    "ep.cuda.use_float16",
    "ep.enable_weightless_mode",
    "session.gqa_value_layout",
    "session.last_position_outputs",
    "session.model_external_initializers_file_folder_path",
    "session.optimized_model_external_initializers_file_name",
    "session.optimized_model_external_initializers_min_size_in_bytes",
    "session.paged_kv_cache",
    "session.sampled_output",
    "session.sampled_rows_output",
)
_BY_LAST_PART = {key.rpartition(".")[2]: key for key in KEYS}
_LIKENESS = 0.85  # no other key of onnxruntime's comes so close to one of these


def config_mistake(key: str, value: str) -> str | None:
    """Returns a warning for a misspelt key, or for a flag that is neither 0 nor 1."""
    if key in _FLAGS and value not in ("0", "1"):
        return f"the config entry {key} is on only if it is '1', so {value!r} leaves it off"
    is_provider_option = key.startswith("ep.") and key.count(".") > 1
    if key in KEYS or is_provider_option:
        return None
    match = closest(key.rpartition(".")[2], _BY_LAST_PART, _LIKENESS)
    return match and f"the config key {key!r} changes nothing (did you mean {_BY_LAST_PART[match]!r}?)"
