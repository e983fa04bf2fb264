"""What the tests of a `device_map` share."""

import torch

OUTER = ("model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head")
# accelerate takes any device but the string "cpu" for an accelerator, and so offloads that too.
AS_GPU = torch.device("cpu")


def held_bytes(module, device):
    return sum(each.nbytes for each in module.parameters() if each.device.type == device)
