"""Counts since the process started."""

_counts = dict.fromkeys(
    (
        "compiles",
        "traces",
        "verified",
        "cache_hits",
        "disk_hits",
        "executions",
        "donated_buffers",
        "host_reads",
        "cpu_fallbacks",
    ),
    0,
)


def count(name: str, amount: int = 1) -> None:
    _counts[name] += amount


def snapshot() -> dict[str, int]:
    return dict(_counts)
