"""What the dispatcher sees of the "mlx" back end."""

from mlxkernels._arrays import Array
from mlxkernels._call import Call, Choice


class Plain:
    def choose(self, call: Call) -> Choice:
        return Choice("ops", "plain MLX ops")

    def run(self, call: Call, variant: str) -> tuple[Array, ...]:
        return call.implementation("plain").run(call.inputs, call.options)


BACKEND = Plain()
