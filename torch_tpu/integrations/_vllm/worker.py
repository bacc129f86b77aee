"""The process that owns a chip: it loads vLLM's model, and runs the steps that the scheduler sends."""

import datetime
import os
import time

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.model_loader import get_model
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheSpec
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, AsyncModelRunnerOutput, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from torch_tpu import device as tpu
from torch_tpu.integrations._serving import sizes
from torch_tpu.integrations._serving.runner import Batch, Limits, Runner
from torch_tpu.integrations._serving.support import metrics, refuse
from torch_tpu.integrations._vllm.attention import Metadata
from torch_tpu.integrations._vllm.requests import Requests


def _layers(config: VllmConfig) -> dict[str, Attention]:
    return config.compilation_config.static_forward_context


class _Runner(Runner):
    def __init__(self, model: nn.Module, config: VllmConfig, pages: int) -> None:
        vocabulary = config.model_config.get_vocab_size()
        limits = Limits(
            tokens=config.scheduler_config.max_num_batched_tokens,
            requests=config.scheduler_config.max_num_seqs,
            length=config.model_config.max_model_len,
            pages=pages,
            page_size=config.cache_config.block_size,
            vocabulary=vocabulary,
            top_logprobs=min(config.model_config.max_logprobs, vocabulary),
        )
        layers = [(layer.num_kv_heads, layer.head_size) for layer in _layers(config).values()]
        super().__init__(model, layers, config.model_config.dtype, limits, config.parallel_config.world_size > 1)
        self._config = config

    def hidden_states(self, tokens: Tensor, positions: Tensor, batch: Batch) -> Tensor:
        metadata = {name: Metadata(batch, i) for i, name in enumerate(_layers(self._config))}
        # vLLM wraps a few small functions in torch.compile, and the step is already being recorded whole.
        with set_forward_context(metadata, self._config), torch.compiler.set_stance("force_eager"):
            return self.model(input_ids=tokens, positions=positions)

    def logits(self, hidden_states: Tensor) -> Tensor:
        return self.model.compute_logits(hidden_states)  # type: ignore[operator]


class Worker(WorkerBase):
    def init_device(self) -> None:
        ranks, seconds = self.parallel_config.world_size, self.parallel_config.distributed_timeout_seconds
        if ranks > 1:  # As torchrun would say it, so that each process takes one chip.
            place = {"RANK": self.rank, "LOCAL_RANK": self.local_rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
            os.environ.update({name: str(value) for name, value in place.items()})
        self.device = torch.device("tpu", self.local_rank)
        tpu.set_device(self.device)
        torch.manual_seed(self.model_config.seed)
        backend, timeout = "tpu_dist" if ranks > 1 else "gloo", seconds and datetime.timedelta(seconds=seconds)
        init_distributed_environment(ranks, self.rank, self.distributed_init_method, self.local_rank, backend, timeout)
        ensure_model_parallel_initialized(ranks, 1)

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        with set_current_vllm_config(self.vllm_config):
            self._model = get_model(vllm_config=self.vllm_config).to(self.device)
        layers = _layers(self.vllm_config).values()
        refuse({f"{type(layer).__name__} layers": type(layer) is not Attention for layer in layers})

    def get_model(self) -> nn.Module:
        return self._model

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    def get_kv_cache_spec(self) -> dict[str, KVCacheSpec]:
        return {name: layer.get_kv_cache_spec(self.vllm_config) for name, layer in _layers(self.vllm_config).items()}

    def determine_available_memory(self) -> int:
        return self.cache_config.kv_cache_memory_bytes or sizes.cache_bytes(
            self.cache_config.gpu_memory_utilization,
            self.scheduler_config.max_num_seqs,
            self.scheduler_config.max_num_batched_tokens,
            self.model_config.get_vocab_size(),
            self.model_config.get_hidden_size(),
        )

    def update_max_model_len(self, max_model_len: int) -> None:
        self.model_config.max_model_len = max_model_len

    def initialize_from_config(self, config: KVCacheConfig) -> None:
        refuse({"layers with different kinds of KV cache": len(config.kv_cache_groups) != 1})
        self.cache_config.block_size = config.kv_cache_groups[0].kv_cache_spec.block_size
        self._runner = _Runner(self._model, self.vllm_config, config.num_blocks)
        self._requests = Requests(self._runner, self.model_config.seed)

    def compile_or_warm_up_model(self) -> CompilationTimes:
        start = time.perf_counter()
        if not self.model_config.enforce_eager:
            self._runner.warm_up()
        return CompilationTimes(time.perf_counter() - start, 0.0)

    def execute_model(self, step: SchedulerOutput) -> ModelRunnerOutput | None:
        """Sampling is in the step's program, so the step waits for sample_tokens, which brings the grammars."""
        self._requests.update(step)
        self._step = step
        return None if step.total_num_scheduled_tokens else EMPTY_MODEL_RUNNER_OUTPUT

    def sample_tokens(self, grammar_output: GrammarOutput | None) -> AsyncModelRunnerOutput:
        return self._requests.launch(self._step, grammar_output)

    def reset_encoder_cache(self) -> None:
        """There is none."""

    def list_loras(self) -> set[int]:
        return set()

    def tpu_metrics(self) -> dict[str, int]:
        """For `collective_rpc("tpu_metrics")`: torch.tpu.metrics() lives in this process."""
        return metrics()
