"""Quantises a model with each format's own library, and also saves the same weights dequantised.

It runs in an engine's environment, which has compressed-tensors and Transformers. SERVING_QUANTIZERS is a folder with
AutoAWQ and AutoGPTQ.
"""

import functools
import os
import sys
import types
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

GROUP = 64  # SmolLM2 is 576 wide, so the usual 128 does not fit.


def _without_init(*packages):
    """These packages import all their models, which need an older Transformers. Their packing code does not."""
    for name in packages:
        module = sys.modules[name] = types.ModuleType(name)
        module.__path__ = [str(Path(os.environ["SERVING_QUANTIZERS"], *name.split(".")))]


def _ranges(weight, top=15):
    """Rounds to the nearest of `top` + 1 values that span each group, with zero among them."""
    groups = weight.unflatten(1, (-1, GROUP))
    low, high = groups.amin(2).clamp(max=0), groups.amax(2).clamp(min=0)
    scales = ((high - low) / top).half().float()
    zeros = (-low / scales).round().clamp(0, top)
    codes = ((groups / scales[..., None]).round() + zeros[..., None]).clamp(0, top)
    return ((codes - zeros[..., None]) * scales[..., None]).flatten(1), scales, zeros


def awq(linears):
    _without_init("awq", "awq.modules", "awq.modules.linear", "awq.modules.triton", "awq.utils")
    sys.modules.setdefault("accelerate", types.ModuleType("accelerate"))
    from awq.modules.linear.gemm import WQLinear_GEMM

    def pack(linear):
        linear.weight.data, scales, zeros = _ranges(linear.weight.data)
        return WQLinear_GEMM.from_linear(linear, 4, GROUP, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())

    config = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm", "zero_point": True}
    return config, {name: pack(linear).state_dict() for name, linear in linears.items()}


def gptq(linears, bits):
    """With its columns in groups out of order, as `desc_act` leaves them."""
    _without_init("auto_gptq", "auto_gptq.nn_modules", "auto_gptq.nn_modules.qlinear")
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

    top = 2**bits - 1

    def pack(linear):
        order = torch.randperm(linear.in_features)
        linear.weight.data[:, order], scales, zeros = _ranges(linear.weight.data[:, order], top)
        packed = QuantLinear(bits, GROUP, linear.in_features, linear.out_features, True)
        zeros = zeros.clamp(min=1)  # The packer stores one less, and so cannot hold a zero point of 0.
        groups = order.argsort() // GROUP
        codes = ((linear.weight.data / scales[:, groups]).round() + zeros[:, groups]).clamp(0, top)
        linear.weight.data = (codes - zeros[:, groups]) * scales[:, groups]
        packed.pack(linear, scales, zeros, groups.int())
        return packed.state_dict() | {"scales": packed.scales.half()}

    config = {"quant_method": "gptq", "bits": bits, "group_size": GROUP, "desc_act": True, "sym": False}
    return config, {name: pack(linear) for name, linear in linears.items()}


def fp8_blocks(linears):
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config = transformers.FineGrainedFP8Config(weight_block_size=(GROUP, GROUP))
    quantizer = Fp8Quantize(types.SimpleNamespace(quantization_config=config))

    def pack(linear):
        state = {name[2:]: x for name, x in quantizer.convert({"x.weight": linear.weight.data}).items()}
        linear.weight.data = state["weight"].float() * state["weight_scale_inv"].kron(torch.ones(GROUP, GROUP))
        return state

    return config.to_dict(), {name: pack(linear) for name, linear in linears.items()}


def compressed(linears, preset):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = preset_name_to_scheme(preset, ["Linear"])
    weights = scheme.weights
    form = "pack-quantized" if weights.num_bits == 4 else f"{weights.type}-quantized"
    weights.group_size = weights.group_size and GROUP
    compressor = BaseCompressor.get_value_from_registry(form)

    def pack(linear):
        weight = linear.weight.data
        groups = (
            weight.view(1, 1, -1)
            if weights.strategy == "tensor"
            else weight.unflatten(1, (-1, weights.group_size or weight.shape[1]))
        )
        scale, zero = calculate_qparams(groups.amin(2), groups.amax(2), weights)
        scale = scale.bfloat16().float()
        state = compressor.compress({"weight": weight, "weight_scale": scale, "weight_zero_point": zero}, scheme)
        linear.weight.data = compressor.decompress(state, scheme)["weight"]
        return state | {"weight_scale": scale.bfloat16()}

    config = QuantizationConfig(
        config_groups={"all": scheme}, format=form, ignore=["lm_head"], quantization_status="compressed"
    )
    return config.model_dump(mode="json"), {name: pack(linear) for name, linear in linears.items()}


FORMS = {
    "awq": awq,
    "gptq4": functools.partial(gptq, bits=4),
    "gptq8": functools.partial(gptq, bits=8),
    "fp8_blocks": fp8_blocks,
}  # Any other name is a preset of compressed-tensors.


def make(source, layers, form, folder, cache_scales=None):
    """Writes `folder`/quantized and `folder`/plain, from the first layers of a model."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, num_hidden_layers=layers)
    linears = {name: x for name, x in model.model.named_modules(prefix="model") if isinstance(x, torch.nn.Linear)}
    config, states = FORMS[form](linears) if form in FORMS else compressed(linears, form)
    model.save_pretrained(f"{folder}/plain")
    tensors = {name: x.data for name, x in model.named_parameters() if name.removesuffix(".weight") not in linears}
    tensors |= {f"{name}.{word}": x.contiguous() for name, state in states.items() for word, x in state.items()}
    if cache_scales:
        config["kv_cache_scheme"] = {
            "type": "float",
            "num_bits": 8,
            "strategy": "tensor",
            "symmetric": True,
            "dynamic": False,
        }
        for i, scales in enumerate(cache_scales):
            tensors |= {
                f"model.layers.{i}.self_attn.{x}_scale": torch.tensor([y]) for x, y in zip("kv", scales, strict=True)
            }
    model.config.quantization_config = config
    model.config.save_pretrained(f"{folder}/quantized")
    save_file(tensors, f"{folder}/quantized/model.safetensors", {"format": "pt"})
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(f"{folder}/quantized")
