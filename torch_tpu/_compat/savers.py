"""The private functions through which PyTorch's savers write, each as its module and its name there."""

_SERIALIZATION, _SAVER = "torch.serialization", "torch.distributed.checkpoint.state_dict_saver"

OPEN_ARCHIVE, WRITE_ARCHIVE = (_SERIALIZATION, "_open_zipfile_writer"), (_SERIALIZATION, "_save")
OPEN_LEGACY_FILE, WRITE_LEGACY_FILE = (_SERIALIZATION, "_open_file_like"), (_SERIALIZATION, "_legacy_save")
# Every storage writer, the Hugging Face one and a user's own included, is driven from here.
SAVE_DISTRIBUTED = _SAVER, "_save_state_dict"
SAVE_ON_THREAD = _SAVER, "_ThreadBasedAsyncCheckpointExecutor.execute_save"
SAVE_IN_PROCESS = _SAVER, "_ProcessBasedAsyncCheckpointExecutor.execute_save"
THREAD_PREFIX = "AsyncCheckpointExecutor"  # Of the name of the thread on which async_save writes.
