"""`use()` on generators and coroutines: a block for each step, and none between steps."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import sys
import types
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator
from typing import TYPE_CHECKING, Any, TypeVar, cast

from gpustream.errors import ClosedError, Error
from gpustream.interop.blocks import Block, Life, block_on, innermost_blocks, would_delay
from gpustream.interop.entry import Entry, gives_up
from gpustream.interop.waking import keep_awake, until_awake
from gpustream.runtime.device import resources_of

if TYPE_CHECKING:
    from gpustream._core import Event

__all__: list[str] = []

_T = TypeVar("_T")


def in_blocks(steps: Any, entry: Entry) -> Generator[Any, Any, Any]:
    """Like `yield from steps`, with each step inside `entry`."""
    advance, argument = steps.send, cast("object", None)
    block: Any = entry
    while True:
        try:
            is_away = block is entry and resources_of(entry.device).lender.is_away()
        except ClosedError as error:
            block, is_away = contextlib.nullcontext(), False
            # A task that only inherited the block most likely needs no GPU.
            if entry.parent is None and advance == steps.send:
                advance, argument = steps.throw, error
        this_step = block
        if is_away and isinstance(entry, _Step) and not isinstance(argument, GeneratorExit):
            try:
                yield from entry.wait_for_device()
            except BaseException as error:
                advance, argument = steps.throw, error
                # The code that cleans up after a cancellation may use the model.
                if entry.was_used and not isinstance(error, Error):
                    continue
                this_step = contextlib.nullcontext()
        with this_step:
            try:
                yielded = [advance(argument)]  # a name would keep an array through the next step
            except StopIteration as stop:
                return stop.value
            finally:
                argument = None  # an error would keep the steps' arrays in a cycle with this frame
        entry.after = None
        try:
            advance, argument = steps.send, (yield yielded.pop())
        except BaseException as error:
            advance, argument = steps.throw, error


def bind_result(result: _T, entry: Entry) -> _T:
    """Another decorator may have hidden that a function is a generator or a coroutine."""
    bind = _BY_RESULT.get(type(result))
    return result if bind is None else cast("_T", bind(lambda: result, entry)())


def bind_generator(function: Callable[..., Any], entry: Entry) -> Callable[..., Any]:
    def on_device(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        with _as_default(entry):
            return (yield from in_blocks(function(*args, **kwargs), entry.again(Entry)))

    return on_device


def bind_coroutine(function: Callable[..., Any], entry: Entry) -> Callable[..., Any]:
    async def on_device(*args: Any, **kwargs: Any) -> Any:
        holds = await keep_awake(entry.device)
        try:
            return await _run(lambda: function(*args, **kwargs), entry.again(_Step))
        finally:
            holds.clear()

    return on_device


def bind_async_generator(function: Callable[..., Any], entry: Entry) -> Callable[..., Any]:
    async def on_device(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        items, step = function(*args, **kwargs), entry.again(_Step)
        advances = [functools.partial(_start_untracked, items)]
        with contextlib.ExitStack() as whole:
            # Responses that are streamed side by side would otherwise swap at every item.
            whole.callback((await keep_awake(entry.device)).clear)
            whole.enter_context(_as_default(entry))
            while True:
                try:
                    yielded = [await _run(advances.pop(), step)]
                except StopAsyncIteration:
                    return
                try:
                    advances = [functools.partial(items.asend, (yield yielded.pop()))]
                except BaseException as error:
                    advances = [functools.partial(items.athrow, error)]

    return on_device


def _as_default(entry: Entry) -> contextlib.AbstractContextManager[None]:
    """A generator's work is done at each yield, so between steps there is only this to keep up."""
    return entry.present() if entry.default else contextlib.nullcontext()


def _start_untracked(items: AsyncGenerator[Any, Any]) -> Awaitable[Any]:
    """The loop closes the generators that it knows of, and this one is its wrapper's to close."""
    hooks = sys.get_asyncgen_hooks()
    try:
        sys.set_asyncgen_hooks(None, lambda _: None)
        return items.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)


_BY_RESULT: dict[type, Callable[..., Any]] = {
    types.GeneratorType: bind_generator,
    types.CoroutineType: bind_coroutine,
    types.AsyncGeneratorType: bind_async_generator,
}


def pass_on_to_tasks(block: Block) -> None:
    """The tasks that the block creates on its event loop run on its device."""
    outer = block.loop.get_task_factory()
    if getattr(outer, "func", None) is not _create_task:
        ours = functools.partial(_create_task, outer)
        block.on_exit(_restore_factory, block.loop, ours, outer)
        block.loop.set_task_factory(ours)


def _restore_factory(loop: Any, ours: object, outer: object) -> None:
    if loop.get_task_factory() is ours:  # the block may have set one of its own
        loop.set_task_factory(outer)


def inherited(block: Block, kind: type[Entry] = Entry) -> Any:
    """The entry for work that the block hands on."""
    stream = None if block.stream is block.resources.stream else block.stream
    return kind(
        block.device,
        block.named,
        stream,
        block.waits,
        swappable=block.swappable,
        parent=block.share_life(),
    )


class _Step(Entry):
    """The steps of one coroutine. None of them waits on the host, which would stop the loop."""

    life: Life
    #: After the work of the latest step, if what comes next has to wait for it.
    end: Event | None = None

    def wait_for_device(self) -> Generator[Any, Any, None]:
        """Until it is awake. Without an event loop, the block's own entry waits."""
        resources, loop = resources_of(self.device), asyncio._get_running_loop()
        while loop is not None and resources.lender.is_away():
            yield from until_awake(resources.memory, loop)

    def _follow(self, block: Block, on_host: bool) -> None:
        if not on_host:  # or else _run has awaited the enclosing block
            super()._follow(block, False)

    def _begun(self, block: Block) -> None:
        block.life = self.life
        if block.loop is not None:
            pass_on_to_tasks(block)

    def _finish(self, block: Block, error: BaseException | None) -> None:
        self._follow_unbound_threads(block)
        self.end = block.mark() if self._must_order(block) else None
        if self.end is not None and (self.join or block.resources.lender.is_most_urgent()):
            block.join(self.end)  # for the other tasks of this thread


@types.coroutine
def _in_steps(awaitable: Any, step: _Step) -> Generator[Any, Any, Any]:
    def whole() -> Generator[Any, Any, Any]:
        try:
            return (yield from _steps_of(awaitable))
        finally:
            step.life.is_over = True  # before the last step marks its end, or a task may be missed

    try:
        return (yield from in_blocks(whole(), step))
    finally:
        if not step.was_used:  # its device never came, and Python would warn that nobody awaited it
            awaitable.close()


def _steps_of(awaitable: Any) -> Any:
    # Before Python 3.12, asyncio wraps some awaitables in a plain generator.
    return awaitable if isinstance(awaitable, types.GeneratorType) else awaitable.__await__()


async def _run(make: Callable[[], Awaitable[Any]], step: _Step) -> Any:
    enclosing = block_on(step.device.gpu)
    if step.wait and enclosing is not None and would_delay(enclosing.device, step.device):
        await _finished(enclosing.mark())
    step.life, is_hurried = Life(), False
    # A task that only inherited its block may live for good, and must not keep the device open.
    with step.present() if step.parent is None else contextlib.nullcontext():
        try:
            return await _in_steps(make(), step)
        except BaseException as error:
            is_hurried = gives_up(error)
            raise
        finally:
            del make  # it may hold the error that is on its way out
            if step.wait and not is_hurried and not step.is_covered():
                await _finished(step.end)


async def _finished(event: Event | None) -> None:
    if event is None:
        return
    if asyncio._get_running_loop() is None:
        event.synchronize()
    else:
        await event


def _create_task(
    outer: Callable[..., Any] | None, loop: Any, coroutine: Coroutine[Any, Any, Any], **options: Any
) -> Any:
    make: Callable[[], Any] = lambda: coroutine  # noqa: E731
    for block in reversed(innermost_blocks()):
        make = functools.partial(_run, make, inherited(block, _Step))
    if outer is None:
        task = asyncio.Task(make(), loop=loop, **options)
    else:
        task = outer(loop, make(), **options)
    task.add_done_callback(lambda _: coroutine.close())  # it may be cancelled before its start
    return task
