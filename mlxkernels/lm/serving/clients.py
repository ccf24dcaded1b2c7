"""The client of a request, as the server's generating thread knows it."""

import socket
from collections.abc import Iterable
from typing import Any

CLIENT = "_mlxkernels_client"  # an attribute of mlx-lm's `GenerationArguments`


class Client:
    def __init__(self, connection: socket.socket | None, schema: dict[str, Any] | None) -> None:
        self._connection, self._is_served = connection, False
        self.schema = schema  # that the reply must follow
        self.reused: int | None = None  # the tokens of its prompt that were not read again
        self.error: Exception | None = None
        self.tokenizer: Any = None  # the server may have loaded another by the reply
        self.constraint: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        """The other ranks of a sharded server get a copy without the connection."""
        return Client, (None, self.schema)

    def dismiss(self) -> None:
        self._is_served = True

    def has_left(self) -> bool:
        """Whether it needs no more tokens. A client that waits sends nothing, not even an end."""
        if self._connection is None:
            return False
        try:
            peek = socket.MSG_PEEK | socket.MSG_DONTWAIT
            return self._is_served or not self._connection.recv(1, peek)
        except BlockingIOError:
            return False
        except OSError:
            return True

    def require_presence(self) -> None:
        if self.has_left():
            raise ConnectionAbortedError("the client has left")


class Processors(list[Any]):
    """A request's logits processors. Through them a batch learns the rest of its arguments."""

    def __init__(self, processors: Iterable[Any], arguments: Any) -> None:
        super().__init__(processors)
        self.arguments = arguments


def client_of(processors: object) -> Client:
    """Without our checks of requests, it is one that never leaves."""
    if isinstance(processors, Processors):
        return getattr(processors.arguments, CLIENT)
    return Client(None, None)
