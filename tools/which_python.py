"""Prints the path of the interpreter that Bazel builds and tests with."""

import sys

if __name__ == "__main__":
    print(sys.executable)
