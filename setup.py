"""Compiles the extension for `pip install .`; under Bazel, only packs the one already built."""

import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from glob import glob
from importlib.util import find_spec
from typing import Any

from setuptools import Extension, find_namespace_packages, setup
from setuptools.command.build_ext import build_ext


class BuildExtension(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        # No interpreter tag, so that the file has the name that Bazel gives it.
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extension(self, ext: Extension) -> None:
        if prebuilt := os.environ.get("PREBUILT_EXTENSION"):
            shutil.copyfile(prebuilt, self.get_ext_fullpath(ext.name))
            return
        torch, pybind11 = (os.path.dirname(find_spec(name).origin) for name in ("torch", "pybind11"))
        ext.include_dirs.append(f"{pybind11}/include")
        # Conda keeps torch's headers with the environment's.
        headers = f"{torch if os.path.isdir(f'{torch}/include/ATen') else sys.base_prefix}/include"
        ext.extra_compile_args += [f"-isystem{headers}", f"-isystem{headers}/torch/csrc/api/include"]
        ext.library_dirs.append(f"{torch}/lib")
        self.compile_in_parallel()
        super().build_extension(ext)

    def compile_in_parallel(self) -> None:
        """setuptools' own --parallel spreads extensions over the cores, but not the files of one."""
        compile_serially = self.compiler.compile

        def compile_files(sources: list[str], **options: Any) -> list[str]:
            with ThreadPoolExecutor(int(os.environ.get("MAX_JOBS") or len(os.sched_getaffinity(0)))) as pool:
                return list(pool.map(lambda source: compile_serially([source], **options)[0], sources))

        self.compiler.compile = compile_files


# Keep the flags in step with .bazelrc and torch_tpu/BUILD.bazel.
extension = Extension(
    "torch_tpu._C",
    sources=sorted(glob("torch_tpu/csrc/**/*.cc", recursive=True)),
    depends=sorted(glob("torch_tpu/csrc/**/*.h", recursive=True)),
    include_dirs=["."],
    libraries=["c10", "torch_cpu", "torch_python"],
    extra_compile_args=["-std=c++20", "-O2", "-g0", "-DNDEBUG", "-fvisibility=hidden"],
    extra_link_args=["-Wl,-rpath,$ORIGIN/../torch/lib"],
)

# A search from the root, which is all that pyproject.toml can ask for, would follow the bazel-* links.
subpackages = find_namespace_packages("torch_tpu", exclude=["csrc", "csrc.*"])

setup(
    packages=["torch_tpu", *(f"torch_tpu.{name}" for name in subpackages)],
    py_modules=["_torch_tpu_autoload", "_torch_tpu_chips", "_torch_tpu_command"],
    ext_modules=[extension],
    cmdclass={"build_ext": BuildExtension},
)
