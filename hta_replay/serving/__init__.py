"""Inference serving: recipes, vLLM launches and expert traffic."""
