"""Lists of feeds that hold none of them in memory, and feeds that know which of the user's files they come from."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from onnx_fp16.runtime.feeds import Feed
from onnx_fp16.samples.on_disk import OnDisk
from onnx_fp16.storage.scratch import Scratch


@dataclass(frozen=True)
class Origin:
    name: str
    """What messages call the sample. Feeds that share a name hold the same rows, as a decoder's steps do."""
    file: str | None = None


class TracedFeed(dict[str, Any]):
    def __init__(self, values: Mapping[str, Any], origin: Origin) -> None:
        super().__init__(values)
        self.origin = origin


def with_origin_of(source: Mapping[str, Any], values: Feed) -> Feed:
    return TracedFeed(values, source.origin) if isinstance(source, TracedFeed) else values


class LazyFeeds:
    """Each feed is made or loaded anew whenever it is asked for."""

    def __init__(self, makers: Iterable[Callable[[], Feed]] = ()) -> None:
        self.makers = list(makers)

    def store(self, feed: Feed, scratch: Scratch) -> None:
        stored, blank = OnDisk(feed, scratch), with_origin_of(feed, {})
        self.makers.append(lambda: with_origin_of(blank, stored.load()))

    def __len__(self) -> int:
        return len(self.makers)

    def __getitem__(self, index: int) -> Feed:
        return self.makers[index]()

    def __iter__(self) -> Iterator[Feed]:
        return (make() for make in self.makers)


Feeds = list[Feed] | LazyFeeds
