"""What the vLLM and SGLang plugins share: it runs the steps that their schedulers choose. See docs/serving.md."""
