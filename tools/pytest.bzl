"""Tests run by pytest. A bare py_test would only import the file, and pass."""

load("@rules_python//python:defs.bzl", "py_test")

# What Hugging Face's client and pip read to find their servers, certificates and caches. Bazel has no wildcards here.
_DOWNLOAD_VARIABLES = """
    HOME XDG_CACHE_HOME XDG_CONFIG_DIRS XDG_CONFIG_HOME
    ALL_PROXY HTTP_PROXY HTTPS_PROXY NO_PROXY all_proxy http_proxy https_proxy no_proxy
    CURL_CA_BUNDLE REQUESTS_CA_BUNDLE SSL_CERT_DIR SSL_CERT_FILE
    HF_ENDPOINT HF_HOME HF_TOKEN HF_HUB_CACHE
    HF_HUB_DISABLE_XET HF_HUB_DOWNLOAD_TIMEOUT HF_HUB_ETAG_TIMEOUT HF_HUB_OFFLINE
    PIP_CACHE_DIR PIP_CERT PIP_CONFIG_FILE PIP_CONSTRAINT PIP_DEFAULT_TIMEOUT PIP_EXTRA_INDEX_URL PIP_FIND_LINKS
    PIP_INDEX_URL PIP_NO_INDEX PIP_PROXY PIP_TRUSTED_HOST
"""

def pytest_test(
        name,
        src,
        downloads = False,
        verify_targets = [],
        args = [],
        data = [],
        deps = [],
        env = {},
        tags = [],
        **kwargs):
    """Runs one file with pytest, under the repository's configuration and tests/conftest.py.

    Args:
      name: The target's name.
      src: The test file.
      downloads: Whether it fetches models or packages. It then runs outside the sandbox, with the user's own caches,
        certificates and proxies.
      verify_targets: Chips such as "v6e". Each adds a target, NAME_CHIP, with TORCH_TPU_VERIFY_TARGET set to it.
      args: More arguments for pytest.
      data: As in py_test.
      deps: What it imports beyond //torch_tpu and //tests/support.
      env: As in py_test.
      tags: As in py_test.
      **kwargs: Other attributes of py_test, such as size and shard_count.
    """
    main = Label("//tools:pytest_main.py")
    variants = {name: {}} | {name + "_" + chip: {"TORCH_TPU_VERIFY_TARGET": chip} for chip in verify_targets}
    for variant, variant_env in variants.items():
        py_test(
            name = variant,
            srcs = [src, main],
            main = main,
            args = ["$(rootpath %s)" % src] + args,
            data = data + [Label("//:pyproject.toml")],
            deps = deps + [Label("//tests:conftest")],
            env = env | variant_env,
            env_inherit = [word for word in _DOWNLOAD_VARIABLES.replace("\n", " ").split(" ") if word and downloads],
            tags = tags + (["no-sandbox", "requires-network"] if downloads else []),
            **({"size": "large"} | kwargs)
        )

def pytest_tests(name = "tests", per_file = {}, **defaults):
    """Makes a pytest_test of every *_test.py in the package, named after its file.

    Args:
      name: A test suite of them all, less the manual ones.
      per_file: For a file's name, arguments of pytest_test that replace the defaults.
      **defaults: Arguments of pytest_test for every file.
    """
    files = native.glob(["**/*_test.py"], allow_empty = True)
    for file in per_file:
        if file not in files:
            fail("per_file names %s, which is not among the test files: %s" % (file, files))
    for file in files:
        pytest_test(name = file.removesuffix(".py"), src = file, **(defaults | per_file.get(file, {})))
    native.test_suite(name = name)
