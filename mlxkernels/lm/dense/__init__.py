"""What the patch changes on a CPU alone: the rest of a model, and the sampler."""

from mlxkernels.lm.dense import functions, products, sampler

FINDERS = [*products.FINDERS, *functions.FINDERS, sampler.find]
