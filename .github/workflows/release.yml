# Builds and checks the artifacts of a tag. It publishes nothing: docs/releasing.md has the rest.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

env:
  TPU_SKIP_MDS_QUERY: "1"
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

jobs:
  build:
    # A wheel needs a C library as new as the one it was built with, and this is what TPU VMs run.
    runs-on: ubuntu-22.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12", "3.13", "3.14", "3.15"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: ./tools/bazelw build //:release
      - name: Check that the tag is the version
        run: test -e "bazel-bin/release/torch_tpu-${GITHUB_REF_NAME#v}.tar.gz"
      - run: python3 tools/check_install.py bazel-bin/release/*
      - run: cp -rL bazel-bin/release dist
      - uses: actions/upload-artifact@v4
        with:
          name: python-${{ matrix.python }}
          path: dist
