"""How long the CPU device takes, roughly, for callers that would rather refuse a problem than wait for it."""

# From tools/bench_cpu.py, rounded down.
_FLOP_A_SECOND = 100e6
_TENSOR_FLOP_A_SECOND = 300e6
_BYTES_A_SECOND = 10e6


def estimate_seconds(flop: float, moved_bytes: float, tensor_cores: bool) -> float:
    rate = _TENSOR_FLOP_A_SECOND if tensor_cores else _FLOP_A_SECOND
    return flop / rate + moved_bytes / _BYTES_A_SECOND
