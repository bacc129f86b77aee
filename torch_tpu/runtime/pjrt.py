"""PJRT, through jaxlib: it exports neither the C API's symbols nor its headers. No other module talks to a plugin."""

import collections
import contextlib
import ctypes
import functools
import hashlib
import importlib.metadata
import io
import math
import os
import re
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.mlir import ir
from numpy.typing import NDArray

from _torch_tpu_chips import CHIPS, chips_on_bus, find_chips
from torch_tpu import _settings
from torch_tpu._compat import gloo_tags
from torch_tpu._compat.jax import (
    LAPACK,
    _jax,
    _profiler,
    alias_of,
    compile_only_devices,
    move_effort,
    result_handler,
    single_device_sharding,
    spec_of_op_sharding,
    to_numpy_did_copy,
    xla_bridge,
    xla_client,
)
from torch_tpu.lowering.context import Target
from torch_tpu.lowering.sharding import REPLICATED, Sharding, from_spec

Buffer = Any
Executable = Any
XlaError = jax.errors.JaxRuntimeError

_NO_LIBTPU = (
    f"libtpu is not installed: run `pip install 'jax[tpu]=={jax.__version__}'`, or install this package's `tpu` extra."
)
_LOADED_BYTES, _HLO_GROWTH = 200 << 10, 4
_MAX_UNTUPLED_ARGUMENTS = 2000  # JAX's limit for a TPU.
_MAX_KEPT_COPY_BYTES = 4096  # A small buffer's copy may have been started ahead of its read.
_WEEK = 7 * 24 * 3600
_profiling = threading.Lock()


def _is_tupled(module: Any, target: Target) -> bool:
    """A TPU has room for only so many arguments. PJRT packs more into a tuple, for a program that is compiled so."""
    if target.platform != "tpu" and target.chip is None:
        return False
    main = ir.SymbolTable(module.operation)["main"]
    return len(main.regions[0].blocks[0].arguments) > _MAX_UNTUPLED_ARGUMENTS


def compile_arguments(
    devices: Any, overrides: Mapping[str, Any], is_tupled: bool, is_partitioned: bool = False
) -> tuple[Any, Any]:
    """The last two arguments of a compile, for a program with a replica, or else a partition, on each device."""
    options = xla_client.CompileOptions()
    ids = np.array([[device.id] for device in devices])
    options.num_replicas, options.num_partitions = (ids := ids.T if is_partitioned else ids).shape
    options.device_assignment = xla_client.DeviceAssignment.create(ids)
    options.parameter_is_tupled_arguments = is_tupled
    if is_partitioned:
        build = options.executable_build_options
        build.use_spmd_partitioning = build.use_shardy_partitioner = True
        build.allow_spmd_sharding_propagation_to_output = [True]
    # With excess precision, fusing would change where bfloat16 is rounded.
    flags = {"xla_allow_excess_precision": False, **overrides}
    move_effort(flags, options.executable_build_options)
    options.env_option_overrides = list(flags.items())
    return _jax.DeviceList(tuple(devices)), options


def _libtpu_version() -> str:
    try:
        return importlib.metadata.version("libtpu")
    except importlib.metadata.PackageNotFoundError:
        return os.environ.get("TPU_LIBRARY_PATH", "")


def _host_features() -> str:
    """XLA:CPU compiles for the processor that it runs on."""
    lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    return hashlib.sha256(str([x for x in lines if x.startswith(("model", "flags", "Features"))]).encode()).hexdigest()


def _topology(devices: Sequence[Any]) -> int | None:
    """A hash of the slice's shape, which a program is compiled for."""
    try:
        return xla_client.get_topology_for_devices(devices).fingerprint()
    except XlaError:  # Not every plugin describes one.
        return None


class Client:
    """The devices of one platform."""

    def __init__(self, client: Any, target: Target, version: str) -> None:
        self._client = client
        self.target = target
        self._devices = client.local_devices()
        self.version = f"{target} {self._devices[0].device_kind} {client.platform_version} {version}"
        self.device_count = len(self._devices)
        self._topology = None if target.platform == "cpu" else _topology(self._devices)
        self.hosts: tuple[int, ...] = ()  # Under SPMD, the processes that run each program together.
        self.sampled_peaks: dict[int, int] = {}  # Under SPMD on the emulator, the most that each chip was seen to hold.
        self.peers: dict[int, int] = {}  # The id of each rank's device.
        self._launches: collections.Counter[tuple[int, ...]] = collections.Counter()
        self._tupled: set[int] = set()  # The ids of the executables that were compiled to take one tuple.
        self.moved: dict[int, Buffer] = {}  # By the id of a buffer of an earlier client, the one that replaces it.

    def device(self, index: int) -> Any:
        """A process that has one chip calls it by its local rank."""
        return self._devices[index if len(self._devices) > 1 else 0]

    def slice_placement(self) -> object:
        """As `placement`, for programs that may be loaded on any rank's chip."""
        return self.peers, self._topology

    def placement(self, device: int) -> object:
        """Where programs are compiled for, as a part of their key in the disk cache. The emulator's can be moved."""
        return self.peers if self.target.platform == "cpu" else (self.peers, self.device(device).id, self._topology)

    def join(self, coordinator: Any, node: int, nodes: int, address: str, timeout: float, chips: int = 1) -> int:
        """Becomes one of the `nodes` processes of a coordination service, each with `chips` devices.

        Returns the id of its first device.
        """
        if self.target.platform == "cpu":
            self._replace_emulator(
                xla_client.make_cpu_client(
                    distributed_client=coordinator,
                    node_id=node,
                    num_nodes=nodes,
                    collectives=_jax.make_gloo_tcp_collectives(coordinator, hostname=address),
                    num_devices=chips,
                    get_local_topology_timeout_minutes=math.ceil(timeout / 60),
                    get_global_topology_timeout_minutes=math.ceil(timeout / 60),
                )
            )
        elif self.target.platform != "tpu":
            raise RuntimeError("A tpu_dist group of several ranks runs on TPUs or the emulator, not on another plugin.")
        elif len(self._devices) > chips or self._client.device_count() < nodes:
            raise RuntimeError(
                f"libtpu was started with {len(self._devices)} chip(s) of {self._client.device_count()}, but each of "
                f"{nodes} ranks needs one. Call init_process_group before the device is first used, or use torchrun."
            )
        self._launches.clear()
        return self._devices[0].id

    def _replace_emulator(self, client: Any) -> None:
        """A client's peers are fixed when it is made, so the buffers that exist move to the new one."""
        owners = {id(new): old for old, new in self.moved.items()}
        buffers, replaced = self._client.live_arrays(), []
        # A client that is dropped waits for its threads, and one may be stuck in a collective.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(client))
        self._client, self._devices = client, client.local_devices()
        for buffer in buffers:
            with contextlib.suppress(RuntimeError):  # It holds the error of a program that failed.
                if not buffer.is_ready():  # Or is lost with one that timed out: all others have finished.
                    continue
                moved = self.upload(0, self.download(buffer))
                if id(buffer) not in owners:
                    weakref.finalize(buffer, self.moved.pop, id(buffer), None).atexit = False
                self.moved[owners.get(id(buffer), id(buffer))] = moved
                replaced.append(buffer)
        for buffer in replaced:  # Only now, as several may share their memory.
            buffer.delete()

    def devices_of(self, ranks: Sequence[int]) -> list[Any]:
        if unknown := sorted(set(ranks) - set(self.peers)):
            raise ValueError(f"its groups are not axes of one mesh: that mesh would need the ranks {unknown}.")
        by_id = {chip.id: chip for chip in self._client.devices()}
        return [by_id[self.peers[rank]] for rank in ranks]

    def all_devices(self) -> list[Any]:
        """Those of every host."""
        return self._client.devices()

    def _placement(
        self, device: int, ranks: Sequence[int], overrides: Mapping[str, Any], is_tupled: bool
    ) -> tuple[Any, Any]:
        return compile_arguments(self.devices_of(ranks) if ranks else [self.device(device)], overrides, is_tupled)

    def runner(self, executable: Executable, ranks: tuple[int, ...], digest: int = 0) -> Callable[[list[Buffer]], Any]:
        """The function that launches a program with collectives once. `digest` is of what the ranks must agree on."""
        if self.target.platform == "cpu":
            # From jaxlib 0.12, ranks must give the same number. Counts would differ: only a transfer's ends run it.
            return functools.partial(executable.execute_sharded, launch_id=1)
        self._launches[ranks] += 1
        # A TPU checks that peers give the same number. jaxlib's own would differ with a rank's own constants.
        launch_id = (digest + self._launches[ranks]) % 2**30 + 1
        return functools.partial(executable.execute_sharded, launch_id=launch_id)

    def current(self, buffers: list[Buffer]) -> list[Buffer]:
        """The buffers, with each that belongs to an earlier client replaced."""
        return [self.moved.get(id(buffer), buffer) for buffer in buffers] if self.moved else buffers

    def result_handler(self, device: int, template: jax.ShapeDtypeStruct, sharding: Sharding = REPLICATED) -> Any:
        """What makes one of a launch's results into a buffer."""
        return _result_handler(self.device(device), template.shape, template.dtype)

    def uploader(
        self, device: int, shape: Sequence[int], dtype: np.dtype[Any]
    ) -> Callable[[list[NDArray[Any]]], Buffer]:
        """What copies an array of this type, given as a list of one, to the device. It runs no Python."""
        return chip_uploader(self.device(device), shape, dtype)

    def upload(self, device: int, host: NDArray[Any]) -> Buffer:
        return self.uploader(device, host.shape, host.dtype)([host])

    def stage(self, device: int, host: NDArray[Any]) -> Buffer:
        """Takes over an array, as an input of the graph that is about to be launched."""
        return self.upload(device, host)

    def download(self, buffer: Buffer) -> NDArray[Any]:
        """The result may be the buffer's own memory."""
        buffer = self.moved.get(id(buffer), buffer)
        buffer.block_until_ready()  # This wait, unlike the copy's, lets Ctrl-C through.
        if self.target.platform != "cpu" and buffer.nbytes > _MAX_KEPT_COPY_BYTES:
            buffer = alias_of(buffer)  # jaxlib keeps the host's copy for as long as the object that was read.
        return to_numpy_did_copy(buffer)[0]

    def transfer(self, buffer: Buffer, device: int) -> Buffer:
        with jax.enable_x64(True):
            return jax.device_put(self.moved.get(id(buffer), buffer), self.device(device), may_alias=False)

    def compile(self, module: Any, device: int, options: Mapping[str, Any], ranks: Sequence[int] = ()) -> Executable:
        """`ranks` are those that run the program together, if it has collectives."""
        is_tupled = _is_tupled(module, self.target)
        executable = self._client.compile_and_load(module, *self._placement(device, ranks, options, is_tupled))
        (self._tupled.add if is_tupled else self._tupled.discard)(id(executable))
        return executable

    def launchable(self, executable: Executable) -> Executable:
        """What a program is launched through."""
        return executable

    def edits_code(self, ranks: Sequence[int]) -> bool:
        """Whether `serialize` edits a program of these ranks, so that it must be loaded from the result to run."""
        return bool(ranks) and self.target.platform == "cpu" and gloo_tags.TAGS_BY_INSTRUCTION

    def serialize(self, executable: Executable, ranks: Sequence[int] = ()) -> bytes:
        """Of what `compile` returned: XLA:CPU leaves the kernels out of an executable that it has loaded.

        The first byte says whether the arguments are a tuple, which loading must be told again.
        """
        code = self._client.serialize_executable(executable)
        code = gloo_tags.tag_in_order(code) if self.edits_code(ranks) else code
        return bytes([id(executable) in self._tupled]) + code

    def deserialize(
        self, code: bytes, device: int, options: Mapping[str, Any], ranks: Sequence[int] = ()
    ) -> Executable:
        if b"lapack_" in code:
            # Lowering such a call finds LAPACK's routines. Without that, running it would crash.
            importlib.import_module(LAPACK).initialize()
        placement = self._placement(device, ranks, options, bool(code[0]))
        return self._client.deserialize_executable(code[1:], *placement)

    @contextlib.contextmanager
    def profiling(self, folder: str, choices: Mapping[str, Any]) -> Iterator[None]:
        """jax.profiler would start JAX's own platforms as well. `choices` are fields of XLA's ProfileOptions."""
        if not _profiling.acquire(blocking=False):
            raise RuntimeError("A trace is being taken already, and XLA takes one at a time.")
        try:
            options = _profiler.ProfileOptions()
            options.python_tracer_level = 0  # Every call inside PyTorch would bury the programs.
            for name, value in choices.items():
                setattr(options, name, value)
            session = _profiler.ProfilerSession(options)
            try:
                yield
            finally:
                session.stop_and_export(folder)
        finally:
            _profiling.release()

    def memory_stats(self, device: int) -> Mapping[str, int]:
        return (self.device(device).memory_stats() if self.target.platform != "cpu" else None) or {}

    def capacity(self, device: int) -> int:
        return self.memory_stats(device).get("bytes_limit") or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@functools.cache
def _sharding(device: Any) -> jax.sharding.Sharding:
    return single_device_sharding(device)


@functools.lru_cache(4096)
def _aval(shape: Sequence[int], dtype: np.dtype[Any]) -> Any:
    return jax.core.ShapedArray(shape, dtype)


@functools.lru_cache(4096)
def _result_handler(device: Any, shape: Sequence[int], dtype: np.dtype[Any]) -> Any:
    return result_handler(_aval(shape, dtype), _sharding(device))


def chip_uploader(chip: Any, shape: Sequence[int], dtype: np.dtype[Any]) -> Callable[[list[NDArray[Any]]], Buffer]:
    return functools.partial(
        _jax.batched_device_put,
        _aval(shape, dtype),
        _sharding(chip),
        devices=[chip],
        force_copy=True,
        host_buffer_semantics=_jax.HostBufferSemantics.IMMUTABLE_ONLY_DURING_CALL,
        enable_x64=True,
    )


def _withheld() -> str:
    """The end of a sentence that says there is no chip."""
    count = len(chips_on_bus())
    return f" (the PCI bus has {count}, but /dev has no node for any)" if count else ""


def _open_tpu() -> Client:
    chips = find_chips()
    if not chips:
        raise RuntimeError(
            f"TORCH_TPU_PLATFORM=tpu, but this machine has no TPU chip{_withheld()}. Set it to cpu for the emulator."
        )
    if xla_bridge.get_tpu_library_path() is None:
        raise RuntimeError(f"This machine has TPU chips, but {_NO_LIBTPU}")
    if "tpu" not in (platforms := jax.config.values["jax_platforms"] or "tpu").split(","):
        raise RuntimeError(f"JAX_PLATFORMS={platforms} keeps libtpu from starting. Add tpu, or unset it.")
    if not xla_bridge.backends_are_initialized():
        # JAX would warn of a deadlock at each DataLoader's fork. Such a child never enters XLA: the device refuses it.
        warnings.filterwarnings("ignore", r"os\.fork\(\) was called.*JAX is multithreaded", RuntimeWarning)
    try:
        # JAX's own client: a chip can be opened only once, and the user's JAX may need it too.
        return Client(xla_bridge.get_backend("tpu"), Target("tpu", chips[0]), _libtpu_version())
    except RuntimeError as error:
        raise RuntimeError(f"libtpu failed to start. Does another process hold the chips?\n{error}") from error


def _plugin_options(path: str) -> Mapping[str, Any]:
    """A GPU plugin, which is known by its file's name, takes JAX's options. Any other may refuse them."""
    kind = re.search("cuda|rocm|gpu", os.path.basename(path).lower())
    if kind is None:
        return {}
    options = dict(xla_client.generate_pjrt_gpu_plugin_options())
    return options | {"platform_name": "ROCM"} if kind[0] == "rocm" else options


def _open_plugin(path: str) -> Client:
    try:
        xla_client.load_pjrt_plugin_dynamically("torch_tpu", os.path.abspath(path))
        xla_client.initialize_pjrt_plugin("torch_tpu")
        client = xla_client.make_c_api_client("torch_tpu", _plugin_options(path))
    except RuntimeError as error:
        raise RuntimeError(f"TORCH_TPU_PLATFORM={path} is not a PJRT plugin that can be started: {error}") from None
    file = os.stat(path)
    # Only a TPU is known to have the custom calls that JAX would use for a platform of its name.
    target = Target("tpu" if client.platform == "tpu" else "pjrt")
    return Client(client, target, f"{os.path.realpath(path)} {file.st_size} {file.st_mtime_ns} {_host_features()}")


def cpu_client(device_count: int) -> Any:
    """XLA:CPU ends the process when a device has waited 40 s for the others, as it may in a large step on few cores.

    Only a flag changes that. XLA reads its flags once, so the variable is then put back for this process's children.
    """
    given = os.environ.get("XLA_FLAGS")
    if device_count > 1 and (given or "-").lstrip().startswith("-"):  # Otherwise it names a file.
        os.environ["XLA_FLAGS"] = f"--xla_cpu_collective_call_terminate_timeout_seconds={_WEEK} {given or ''}"
        xla_client.CompileOptions()
        if given is None:
            del os.environ["XLA_FLAGS"]
        else:
            os.environ["XLA_FLAGS"] = given
    return xla_client.make_cpu_client(num_devices=device_count)


def open_client(device_count: int, emulator: type[Client] = Client) -> Client:
    chip = _settings.EMULATE.get()
    platform = "cpu" if chip else _settings.PLATFORM.get()
    if platform == "tpu" or (not platform and find_chips()):
        client = _open_tpu()
    elif platform in ("", "cpu"):
        if not platform:
            warnings.warn(
                f"No TPU chip was found{_withheld()}, so the tpu device runs on XLA's CPU backend, as an emulator. "
                "Set TORCH_TPU_PLATFORM=cpu to choose that without this warning.",
                stacklevel=1,
            )
        # A client of our own: JAX's would look for a TPU, and libtpu would call the cloud's metadata service.
        client = emulator(cpu_client(device_count), Target("cpu", chip), _host_features())
    else:
        client = _open_plugin(platform)
    if client.device_count < device_count:
        raise RuntimeError(f"{device_count} tpu devices were expected, but the platform has {client.device_count}.")
    return client


class TpuCompiler:
    """The real TPU compiler, for a chip that this machine need not have."""

    def __init__(self, chip: str, topology: str | None = None) -> None:
        if xla_bridge.get_tpu_library_path() is None:
            raise RuntimeError(f"Compiling for {chip} needs the TPU compiler, but {_NO_LIBTPU}")
        if not find_chips():
            # Without these, libtpu asks the cloud's metadata service what machine it is on.
            os.environ["TPU_SKIP_MDS_QUERY"] = "1"
            os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v6e-8")
            os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
            os.environ.setdefault("TPU_WORKER_ID", "0")
            os.environ.setdefault("ALLOW_MULTIPLE_LIBTPU_LOAD", "1")  # Its lock file guards chips, and there are none.
        self.target = Target("tpu", chip)
        topology = topology or CHIPS[chip].topology
        self.version = f"{topology} {_libtpu_version()}"
        self.devices = compile_only_devices(xla_bridge.make_pjrt_tpu_topology(topology))

    def compile(
        self, module: Any, options: Mapping[str, Any], ranks: Sequence[int] = (), grid: jax.sharding.Mesh | None = None
    ) -> Executable:
        ranks = range(grid.size) if grid else ranks
        if max(ranks, default=0) >= len(self.devices):
            raise ValueError(f"its slice has {len(self.devices)} chips, which is too few for the ranks {list(ranks)}.")
        chips = [self.devices[rank] for rank in ranks or (0,)]
        arguments = compile_arguments(chips, options, _is_tupled(module, self.target), grid is not None)
        return chips[0].client.compile(module, *arguments)


def output_shardings(executable: Executable, grid: jax.sharding.Mesh) -> tuple[Sharding, ...]:
    chosen = executable.get_output_shardings() if grid.size > 1 else None
    if chosen is None:
        return (REPLICATED,) * len(executable.get_output_layouts())
    return tuple(from_spec(grid, spec_of_op_sharding(each, grid)) for each in chosen)


def working_bytes(executable: Executable) -> int:
    """The device memory that a run of the program needs, or 0 if its plugin does not say."""
    try:
        memory = executable.get_compiled_memory_stats()
    except RuntimeError:
        return 0
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return held + memory.temp_size_in_bytes


def code_bytes(executable: Executable, module: Any) -> int:
    """About what a loaded program takes: its code, and its HLO with its constants, which grow with its module."""
    module.operation.write_bytecode(file := io.BytesIO())
    with contextlib.suppress(XlaError):
        return _LOADED_BYTES + max(executable.size_of_generated_code_in_bytes(), 0) + _HLO_GROWTH * file.tell()
    return _LOADED_BYTES + _HLO_GROWTH * file.tell()
