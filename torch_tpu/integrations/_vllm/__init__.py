"""vLLM's platform plugin. The models and the scheduler are vLLM's, and our worker runs their steps."""

from torch_tpu.integrations._serving.support import check_version

check_version("vllm")
