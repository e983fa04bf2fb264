"""The names of attributes by which `quantize_model` tells `save_pretrained` of its options."""

# Set on a layer that was packed with `share_scales=False`, so that saving need not ask again.
OWN_SCALE = "keeps_own_global_scale"
# Set on every layer that is packed here. It may have been loaded packed and then unpacked, and
# saving must not give it the quantised inputs that its old checkpoint declared.
OWN_INPUTS = "keeps_own_inputs"
