"""A platform for vLLM, on which its own wheel runs on a CPU. It knows nothing of narrowgemm.

The wheel has no CPU extensions, so `operators` supplies the few that vLLM's CPU runner calls. The
scheduler, loader, models, layer fusion and parallelism are vLLM's own. It decodes greedily, with
causal attention and no speculation.
"""


def platform():
    return "cpu_testbed.platforms.Platform"
