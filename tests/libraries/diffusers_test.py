"""Diffusers' pipelines around a small UNet. Noise comes from a CPU generator, so that both devices get the same."""

import pytest
import torch
from diffusers import (
    AutoencoderKL,
    DDIMScheduler,
    DDPMPipeline,
    DDPMScheduler,
    DPMSolverMultistepScheduler,
    EulerDiscreteScheduler,
    StableDiffusionPipeline,
    UNet2DConditionModel,
    UNet2DModel,
)

from tests.support.counting import counting
from tests.support.parity import assert_close

pytestmark = [pytest.mark.manual, pytest.mark.filterwarnings("ignore:The tpu device keeps compiling")]

SIZES = {"sample_size": 8, "block_out_channels": (8, 8), "layers_per_block": 1, "norm_num_groups": 4}


def draw(pipeline, **options):
    pipeline.set_progress_bar_config(disable=True)
    return pipeline(generator=torch.Generator().manual_seed(0), output_type="np", **options).images


def test_a_saved_ddpm_pipeline_draws_the_image_of_the_cpu(tmp_path):
    torch.manual_seed(0)
    unet = UNet2DModel(down_block_types=["DownBlock2D"] * 2, up_block_types=["UpBlock2D"] * 2, **SIZES)
    on_cpu = DDPMPipeline(unet, DDPMScheduler())
    on_cpu.save_pretrained(tmp_path)
    on_tpu = DDPMPipeline.from_pretrained(tmp_path).to("tpu")
    expected = draw(on_cpu, num_inference_steps=4)
    assert on_tpu.device.type == "tpu" and expected.std() > 0.1
    assert_close(draw(on_tpu, num_inference_steps=4), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("scheduler", [DDIMScheduler, EulerDiscreteScheduler, DPMSolverMultistepScheduler])
def test_stable_diffusion_with_guidance_and_a_second_image_compiles_nothing(scheduler):
    torch.manual_seed(0)
    blocks = {
        "down_block_types": ["CrossAttnDownBlock2D", "DownBlock2D"],
        "up_block_types": ["UpBlock2D", "CrossAttnUpBlock2D"],
    }
    unet = UNet2DConditionModel(cross_attention_dim=8, attention_head_dim=2, mid_block_type=None, **blocks, **SIZES)
    vae = AutoencoderKL(block_out_channels=(8,), norm_num_groups=4)
    unused = dict.fromkeys(["text_encoder", "tokenizer", "safety_checker", "feature_extractor"])
    pipeline = StableDiffusionPipeline(
        vae=vae, unet=unet, scheduler=scheduler(steps_offset=1), requires_safety_checker=False, **unused
    )
    prompts = {"prompt_embeds": torch.randn(1, 5, 8), "negative_prompt_embeds": torch.randn(1, 5, 8)}
    expected = draw(pipeline, num_inference_steps=5, **prompts)
    assert_close(draw(pipeline.to("tpu"), num_inference_steps=5, **prompts), expected)
    draw(pipeline, num_inference_steps=5, **prompts)
    with counting() as counts:
        draw(pipeline, num_inference_steps=5, **prompts)
    assert counts["compiles"] == 0 and counts["executions"]
