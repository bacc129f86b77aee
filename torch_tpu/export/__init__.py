"""Export to StableHLO and LiteRT."""

from torch_tpu.export._litert import LiteRTReport, to_litert
from torch_tpu.export._stablehlo import load_stablehlo, to_stablehlo

__all__ = ["LiteRTReport", "load_stablehlo", "to_litert", "to_stablehlo"]
