"""What the patch changes on a CPU alone: the rest of a model, and the sampler."""

from mlxkernels.lm.dense import embeddings, functions, gemma, products, sampler
from mlxkernels.lm.patching.patch_targets import MLX_LM, Finder

FINDERS = [*products.FINDERS, *functions.FINDERS, embeddings.FINDER, *gemma.FINDERS]
FINDERS.append(Finder(MLX_LM, sampler.find))
