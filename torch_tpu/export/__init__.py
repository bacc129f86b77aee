"""Export to StableHLO and LiteRT."""
