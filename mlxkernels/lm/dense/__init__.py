"""What the patch changes on a CPU alone: the rest of a model, and the sampler."""

from mlxkernels.lm.dense import embeddings, functions, products, sampler
from mlxkernels.lm.patching.patch_targets import MLX_LM, Finder

FINDERS = [*products.FINDERS, *functions.FINDERS, embeddings.FINDER, Finder(MLX_LM, sampler.find)]
