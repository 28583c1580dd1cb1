"""A worker extension that keeps vLLM's CPU build from repacking its weights, as a GPU does not."""

import vllm._custom_ops

from actorlite.integrations.vllm import WorkerExtension

vllm._custom_ops._supports_onednn = False


class Extension(WorkerExtension):
    pass
