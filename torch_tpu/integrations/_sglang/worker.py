"""Loads SGLang's model on the device, and runs the batches that the scheduler makes."""

import time
from typing import Any

import torch
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.managers.tp_worker import TpModelWorker
from sglang.srt.mem_cache.memory_pool import ReqToTokenPool
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.model_executor.model_runner_components.layer_setup import resolve_layer_indices
from sglang.srt.model_loader import get_model as load_model
from sglang.srt.runtime_context import get_device, get_exec, get_model, get_schedule
from sglang.srt.utils import reserve_rope_cache_for_long_sequences
from torch import Tensor

from torch_tpu import device as tpu
from torch_tpu.integrations._serving import sizes
from torch_tpu.integrations._serving.runner import Batch, Limits, Runner
from torch_tpu.integrations._serving.support import refusal
from torch_tpu.integrations._sglang.options import TOP_LOGPROBS
from torch_tpu.integrations._sglang.pages import Allocator, Pool
from torch_tpu.integrations._sglang.requests import Requests


class _Attention:
    def __init__(self, batch: Batch) -> None:
        self._batch = batch

    def forward(self, query: Tensor, key: Tensor, value: Tensor, layer: RadixAttention, *_: Any) -> Tensor:
        query = query.unflatten(1, (layer.tp_q_head_num, -1))
        return self._batch.attend(layer.layer_id, query, key, value, layer.scaling, None, None).flatten(1)


class _Runner(Runner):
    model: Any
    penalizes_prompt = False
    filters_jointly = True
    scores_raw_logits = False

    def hidden_states(self, tokens: Tensor, positions: Tensor, batch: Batch) -> Tensor:
        # Only attention would read where the requests lie, and ours has that from `batch`.
        step = ForwardBatch(ForwardMode.DECODE, len(tokens), tokens, None, None, None, 0, positions=positions)
        with forward_context(ForwardContext(attn_backend=_Attention(batch))), torch.compiler.set_stance("force_eager"):
            return self.model.model(tokens, positions, step)

    def logits(self, hidden_states: Tensor) -> Tensor:
        logits = self.model.logits_processor._compute_lm_head(hidden_states, self.model.lm_head)
        return logits[:, : self.limits.vocabulary]


class _FixedWeights:
    """Answers every request to update the weights."""

    def __getattr__(self, name: str) -> Any:
        return lambda *_, **__: (False, refusal({name: True}))


class _ModelRunner(ModelRunner):
    """What the scheduler reads of a model runner. Its device is the host, where the scheduler then keeps its books."""

    canary_manager = None
    prefill_aware_swa = False
    preloaded_weights_bytes = 0
    sliding_window_size = None
    attn_backend = None
    eplb_manager = None
    decode_cuda_graph_runner = prefill_cuda_graph_runner = None

    @property
    def logical_max_total_num_tokens(self) -> int:
        return self.max_total_num_tokens

    def init_torch_distributed(self) -> None:
        super().init_torch_distributed()
        self.device = "cpu"

    def init_weight_updater(self) -> None:
        self.weight_updater = _FixedWeights()

    def initialize(self) -> None:
        start, config, wanted = time.perf_counter(), self.model_config, get_model()
        self.init_memory_saver_adapter()
        self.load_config = LoadConfig(
            load_format=wanted.load_format,
            download_dir=wanted.download_dir,
            model_loader_extra_config=wanted.model_loader_extra_config,
        )
        # Slicing and joining weights on the host compiles nothing.
        model = load_model(model_config=config, load_config=self.load_config, device_config=DeviceConfig("cpu"))
        reserve_rope_cache_for_long_sequences(model, config, None)
        self.model = model.to("tpu")
        self.dtype = self.kv_cache_dtype = config.dtype
        self.layer_info = resolve_layer_indices(
            model=model, model_config=config, is_draft_worker=False, draft_model_idx=None
        )
        self.weight_load_mem_usage = tpu.memory_allocated() / 2**30
        self.weight_load_time = time.perf_counter() - start

    def alloc_memory_pool(self, _: Any = None) -> None:
        config, schedule, page = self.model_config, get_schedule(), self.page_size
        layers = [(x.tp_k_head_num, x.head_dim) for x in self.model.modules() if isinstance(x, RadixAttention)]
        token_bytes = 2 * self.dtype.itemsize * sum(heads * width for heads, width in layers)
        requests = schedule.max_running_requests
        step = max(requests, schedule.chunked_prefill_size if schedule.chunked_prefill_size > 0 else config.context_len)
        room = sizes.cache_bytes(
            self.mem_fraction_static, requests, step, config.vocab_size, config.hidden_size, schedule.max_total_tokens
        )
        tokens = min(room // token_bytes - page, schedule.max_total_tokens or room) // page * page
        if tokens <= page:
            raise ValueError(
                f"The KV cache holds only {max(tokens, 0)} tokens. Raise mem_fraction_static or max_total_tokens."
            )
        top = min(TOP_LOGPROBS, config.vocab_size)
        limits = Limits(step, requests, config.context_len, tokens // page + 1, page, config.vocab_size, top)
        self.runner = _Runner(self.model, layers, self.dtype, limits)
        self.max_total_num_tokens, self.max_running_requests = tokens, requests
        self.req_to_token_pool = ReqToTokenPool(requests, config.context_len + 4, "cpu", enable_memory_saver=False)
        self.token_to_kv_pool = pool = Pool(tokens, page, self.dtype, len(layers), token_bytes)
        self.token_to_kv_pool_allocator = Allocator(tokens, page, self.dtype, "cpu", pool, need_sort=False)
        self.init_ngram_embedding_manager()

    def init_attention_backends(self) -> None:
        """Each step makes its own."""

    def init_cuda_graphs(self, capture_decode_cuda_graph: bool = True) -> None:
        if not get_exec().graph.disable_cuda_graph:
            self.runner.warm_up()


class Worker(TpModelWorker):
    def __init__(self, arguments: Any, port: int) -> None:
        tpu.init()
        super().__init__(arguments, get_device().gpu_id, port)

    def _init_model_runner(self) -> None:
        share = get_schedule().mem_fraction_static
        self._model_runner = _ModelRunner(self.model_config, share, self.gpu_id, self.nccl_port, self.server_args)

    def alloc_memory_pool(self, *arguments: Any, **options: Any) -> None:
        super().alloc_memory_pool(*arguments, **options)
        self._requests = Requests(self._model_runner.runner, self.random_seed)

    def forward_batch_generation(self, batch: Any, **_: Any) -> Any:
        return self._requests.run(batch)
