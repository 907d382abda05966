"""Loaded into a CPU run, it lets vLLM's engine keep the priority of the other processes."""

from areal_verl.cpu import vllm_plugin

vllm_plugin._ENGINE_NICENESS = 0
