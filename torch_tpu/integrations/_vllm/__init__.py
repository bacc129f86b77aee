"""vLLM's platform plugin. The models and the scheduler are vLLM's, and our worker runs their steps."""

from torch_tpu.integrations._registration import check_release

check_release("vllm")
