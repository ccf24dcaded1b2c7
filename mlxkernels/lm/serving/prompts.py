"""The prompts of a continuous batch, from their arrival until their answers begin.

Prompts that begin alike are read once: the later one waits, and goes on from a copy of the earlier
one's cache.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from mlxkernels.lm.cache.trimming import common_prefix
from mlxkernels.lm.speculation.row import Row

_LEAST_SHARED = 64  # tokens that are worth waiting for


@dataclass(eq=False)
class Request:
    uid: int
    prompt: list[int]
    cache: list[Any]  # until it has a row
    reused: int  # the tokens of the prompt that this cache holds
    stops: list[int]  # the ends of the prompt's segments that lie ahead
    max_tokens: int
    sampler: Callable[..., Any] | None
    processors: Sequence[Any]
    matcher: Any  # of mlx-lm's `StopSequences`
    num_draft_tokens: int | None
    is_whole: bool  # False if its cache holds tokens from before the prompt
    row: Row | None = None
    is_answering: bool = False
    early_error: Exception | None = None  # from before it was answered
    leader: "Request | None" = None  # from which it will get the first `shared` tokens
    shared: int = 0
    followers: list["Request"] = field(default_factory=list)

    @property
    def held(self) -> int:
        """How many tokens its cache holds."""
        return self.reused + (self.row.cached.held if self.row else 0)

    @property
    def layers(self) -> list[Any]:
        return self.row.layers if self.row else self.cache

    @property
    def error(self) -> Exception | None:
        return self.early_error or (self.row.error if self.row else None)

    def next_stop(self, step: int) -> int:
        """Where its next piece of prefill ends."""
        ahead = [follower.shared for follower in self.followers]
        return min(self.stops[0], (self.held // step + 1) * step, *ahead)

    def follow(self, earlier: Sequence["Request"]) -> None:
        """Waits for the one of these that shares most of its prompt, if that has yet to read it."""
        self.leader, self.shared = None, self.reused + _LEAST_SHARED - 1
        most = min([len(self.prompt) - 1, *(follower.shared for follower in self.followers)])
        for other in earlier if self.is_whole else ():
            shared = min(common_prefix(self.prompt, other.prompt), most, len(other.prompt) - 1)
            start = other.shared if other.leader else other.held
            if other.is_whole and shared > self.shared and shared >= start:
                self.leader, self.shared = other, shared
        if self.leader is not None:
            self.leader.followers.append(self)
            if self.leader.leader is None:
                self.leader.hand_over()

    def hand_over(self) -> None:
        """Gives a copy of its cache to each follower that has waited for this point."""
        for follower in [x for x in self.followers if x.shared == self.held]:
            self.followers.remove(follower)
            follower.cache, follower.reused = copy.deepcopy(self.layers), self.held
            follower.leader = None
            follower.hand_over()
