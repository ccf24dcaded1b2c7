"""The private names of mlx-vlm that we use. Any release may change them."""

GATED_DELTA_WITH_STATES = "_gated_delta_with_states_ops"  # in Qwen3.5's `gated_delta`
DECODING_CONVOLUTION = "_causal_conv1d_decode"  # of Qwen3.5's delta layer
# Of its two classes `VisionDataset`.
COMPLETION_PREFIX = "_completion_prefix"
CONVERSATION = "_conversation"
RENDER = "_render"
