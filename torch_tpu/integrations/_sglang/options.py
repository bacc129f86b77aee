"""Which of SGLang's options the device supports, at start-up and in a request."""

from typing import Any

import msgspec
import torch

from torch_tpu.integrations._serving import sizes
from torch_tpu.integrations._serving.support import refusal, refuse

ATTENTION = "torch_native"  # Under any other name, the scheduler calls Triton. The worker brings its own attention.
TOP_LOGPROBS = 20

# There are hundreds of options, so all are refused but these groups of them, and these single ones.
_GROUPS = {"serving", "observability", "schedule", "device"}
_REFUSED_IN_GROUPS = """
    debug_tensor_dump_input_file debug_tensor_dump_layers debug_tensor_dump_output_folder forward_hooks kv_canary
    mlx_enable_sampling msprobe_dump_config prefill_only_disable_kv_cache use_ray
"""
_SINGLES = """
    context_length download_dir dtype json_model_override_args model_config_parser model_loader_extra_config model_path
    revision trust_remote_code weight_loader_disable_mmap weight_loader_drop_cache_after_load
    weight_loader_prefetch_checkpoints weight_loader_prefetch_num_threads
    disable_radix_cache enable_session_radix_cache radix_eviction_policy radix_eviction_policy_config
    disable_cuda_graph disable_decode_cuda_graph disable_prefill_cuda_graph disable_custom_all_reduce
    dist_init_addr dist_timeout enable_fp32_lm_head enable_tf32_matmul nccl_port
"""
_VALUES = {
    "attention_backend": [ATTENTION],
    "device": ["tpu"],
    "grammar_backend": ["xgrammar", "none"],
    "load_format": ["safetensors", "pt", "dummy"],
    "model_impl": ["sglang"],
}


def _unsupported(given: dict[str, Any]) -> dict[str, bool]:
    from sglang.srt.arg_groups.arg_utils import namespace_of
    from sglang.srt.server_args import ServerArgs

    groups, found = namespace_of(ServerArgs), {}
    for field in msgspec.structs.fields(ServerArgs):
        name, value = field.name, given[field.name]
        default = field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
        if name in _VALUES:
            is_supported = value in _VALUES[name]
        else:
            is_supported = name in _SINGLES.split() or (
                groups[name] in _GROUPS and name not in _REFUSED_IN_GROUPS.split()
            )
        found[f"{name}={value}"] = value != default and not is_supported and not name.startswith("_")
    return found


def check_and_complete(arguments: Any) -> None:
    from sglang.srt.configs.model_config import ModelConfig

    refuse(_unsupported(arguments._raw_input))
    model = ModelConfig(
        arguments.model_path,
        trust_remote_code=arguments.trust_remote_code,
        revision=arguments.revision,
        context_length=arguments.context_length,
        model_override_args=arguments.json_model_override_args,
        dtype=arguments.dtype,
    )
    architecture = model.hf_config.architectures[0]
    refuse(
        {
            f"{architecture} models": architecture not in ("LlamaForCausalLM", "Qwen3ForCausalLM"),
            f"quantization={model.quantization}": model.quantization,
            f"dtype={model.dtype}": model.dtype not in (torch.bfloat16, torch.float32),
            "sliding-window attention": getattr(model.hf_config, "use_sliding_window", False),
        }
    )
    arguments.disable_overlap_schedule = True  # It would keep the sampled tokens in tensors of every length.
    arguments.page_size = arguments.page_size or sizes.page_size(model.context_len)
    arguments.mem_fraction_static = arguments.mem_fraction_static or 0.92
    arguments.max_running_requests = arguments.max_running_requests or 256


def request_error(request: Any) -> str:
    """Why the request cannot be served, or nothing."""
    tokens, vocabulary = request.origin_input_ids, request.vocab_size
    if tokens and not 0 <= min(tokens) <= max(tokens) < vocabulary:
        return f"The prompt has a token outside the vocabulary of {vocabulary}."
    return refusal(
        {
            "beam_width": (request.sampling_params.beam_width or 1) > 1,
            "input_embeds": request.input_embeds is not None,
            "positional_embed_overrides": request.positional_embed_overrides is not None,
            "return_sampling_mask": request.return_sampling_mask,
            "token_ids_logprob": request.logprob.token_ids_logprob is not None,
            "token_indices_to_pool": request.token_indices_to_pool is not None,
            f"top_logprobs_num above {TOP_LOGPROBS}": request.logprob.top_logprobs_num > TOP_LOGPROBS,
        }
    )
