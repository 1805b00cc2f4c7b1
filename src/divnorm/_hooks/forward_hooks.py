"""Uses torch's forward hooks to observe or change the layers that a user's own code calls.

The hooks hold nothing, and stay on a module for as long as any thread needs them. They pass each call to the
`HookHandler` of the calling thread or task, which decides whether to record, change or adapt the output.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from divnorm._hooks import taps
from divnorm._hooks.outputs import Layout, change_activation
from divnorm._kernels import Frames, compat

Arguments = tuple[Any, ...]
AdaptSite = Callable[[Frames, int], Frames]
"""A function that runs a site's mechanism, given the module's activation and the number of its call."""
_Undo = Callable[[], None]
_Patch = Callable[[Any], _Undo]
"""A function that changes an object, and returns the function that undoes the change."""

_SITE_NAME = "_adapted_as"  # This attribute marks a module that a mechanism follows.


class HookHandler:
    """The object that decides, for one thread or task, what divnorm's forward hooks do when a module is called.

    This base class is the default, for calls that come from no divnorm network or trial run. It refuses to run an
    adapted module, or to record or change an output whose time axis is unknown.
    """

    def __init__(self) -> None:
        self.entered: set[nn.Module] = set()
        """The modules whose pre-hook has run, and whose `forward` has not yet begun."""

    def before_call(self, module: nn.Module, arguments: Arguments, *, skips_hooks: bool) -> Arguments:
        """Return the arguments to give a module. `skips_hooks` says that its `forward` is being called directly."""
        if is_site(module):
            raise RuntimeError(
                f"{getattr(module, _SITE_NAME)} adapts, and was called outside its network, or in another thread. Call "
                "what dn.adapt returned, and turn gradient checkpointing off."
            )
        return arguments

    def after_call(self, module: nn.Module, arguments: Arguments, output: Any) -> Any:
        """Return what the caller of a module gets in place of its output."""
        if taps.is_tapped_by_caller(module):
            return output
        if taps.has_output_tap(module):
            raise TypeError(
                f"Nothing tells which axis of this {type(module).__name__}'s output is time. Choose a mechanism, or "
                "a layer within a dn.Sequential or a model from dn.adapt."
            )
        taps.count_call(module)
        return output


_handler: ContextVar[HookHandler | None] = ContextVar("handler", default=None)


@contextmanager
def attach_taps(new_taps: Iterable[taps.Tap]) -> Iterator[taps.TapBlock]:
    """Make some taps, which are requests to record or change a layer's output, act until the `with` block ends.

    They act only in this thread or task, and after any that were attached before.
    """
    with taps.open_block(new_taps) as block, ExitStack() as stack:
        for layer in block.taps:
            if not getattr(layer, "runs_own_taps", False):
                stack.enter_context(_patched(layer, _add_hook))
        yield block


@contextmanager
def intercept_calls(modules: Iterable[nn.Module], handler: HookHandler) -> Iterator[None]:
    """Pass every call of some modules to a handler until the block ends, even a direct call of `forward`."""
    with taps.set_in_context(_handler, handler), _without_compiler(), ExitStack() as stack:
        for module in modules:
            for patch in _add_hook, _add_pre_hook, _wrap_forward:
                stack.enter_context(_patched(module, patch))
        yield


def folded_call(
    batch: int,
    time: int,
    layer: nn.Module | None = None,
    *,
    more_frames: bool = False,
    layouts: Mapping[nn.Module, Mapping[int, Layout]] | None = None,
    sites: Mapping[nn.Module, AdaptSite] | None = None,
) -> AbstractContextManager[None]:
    """Return a `with` block in which a module runs on `[batch * time, ...]` and some of its layers see sequences.

    Those are the layers that a mechanism follows (sites), and those that are being recorded or changed (by taps).

    Parameters
    ----------
    batch, time
        The number of sequences, and of frames in each.
    layer
        The module that is run, if the network will apply that module's own taps afterwards.
    more_frames
        Whether the same calls will recur for later frames of the chunk.
    layouts
        The layouts of the inner modules that have taps or are sites, by the number of their call.
    sites
        The function that adapts each module that is a site. It acts before any tap.
    """
    if not sites and not taps.taps_are_attached():
        return nullcontext()
    return _FoldedCall(batch, time, layouts or {}, sites or {}).running(layer, more_frames)


@dataclass
class _FoldedCall(HookHandler):
    """The handler of hooks while a module runs on `[batch * time, ...]`.

    It presents an inner layer's output as sequences to any mechanism, recording or intervention there, and gives the
    result back to the model with the axes in their original order.
    """

    batch: int
    time: int
    layouts: Mapping[nn.Module, Mapping[int, Layout]]
    sites: Mapping[nn.Module, AdaptSite]
    entered: set[nn.Module] = field(default_factory=set)
    finished_calls: Counter[nn.Module] = field(default_factory=Counter)
    overwritten_inputs: dict[nn.Module, Tensor] = field(default_factory=dict)

    @contextmanager
    def running(self, layer: nn.Module | None, more_frames: bool) -> Iterator[None]:
        """Take over this thread's hook calls until the `with` block ends, and add any hooks that modules lack."""
        with ExitStack() as stack:
            stack.enter_context(taps.set_in_context(_handler, self))
            if taps.taps_are_attached():
                stack.enter_context(taps.running_layer(layer, more_frames=more_frames))
                if self.layouts:
                    stack.enter_context(_without_compiler())
            for module, layouts in self.layouts.items():
                if not is_site(module):  # A site has its hooks for good.
                    for patch in _patches_for(layouts.values()):
                        stack.enter_context(_patched(module, patch))
            yield

    def before_call(self, module: nn.Module, arguments: Arguments, *, skips_hooks: bool) -> Arguments:
        """Remember the input of an in-place module. Its caller may ignore the output, so the result must go there."""
        if module not in self.sites:
            super().before_call(module, arguments, skips_hooks=skips_hooks)
        layout = self.layouts[module].get(self.finished_calls[module] + 1) if self._acts_on(module) else None
        if layout is None or not layout.in_place or not arguments:
            return arguments
        self.overwritten_inputs[module] = arguments[0]
        if torch.is_grad_enabled():  # The backward pass needs what the module itself computed.
            return arguments[0].clone(), *arguments[1:]
        return arguments

    def after_call(self, module: nn.Module, arguments: Arguments, output: Any) -> Any:
        """Return a module's output after it has passed through any mechanism, recording or intervention there."""
        if not self._acts_on(module):
            return super().after_call(module, arguments, output)
        self.finished_calls[module] += 1
        changed = change_activation(output, partial(self._changed, module))
        overwritten = self.overwritten_inputs.pop(module, None)
        if overwritten is None or output is not arguments[0]:
            return changed
        return overwritten.copy_(changed)  # This costs nothing if the result is there already.

    def _acts_on(self, module: nn.Module) -> bool:
        """Return whether a mechanism follows the module, or a recording or an intervention needs its output."""
        return module in self.sites or (module in self.layouts and taps.has_output_tap(module))

    def _changed(self, module: nn.Module, activation: Tensor) -> Tensor:
        """Pass a module's output through any mechanism that follows it, and then any recording or intervention."""
        call = self.finished_calls[module]
        name = getattr(module, _SITE_NAME, f"This {type(module).__name__}")
        layout = self.layouts[module].get(call)
        if layout is None:
            raise RuntimeError(
                f"{name} runs more often than it did when its axes were probed, with dropout off, so nothing is known "
                f"of its call {call}. Choose a module that runs equally often for every input and in training."
            )
        unchanged = Frames(layout.rows(activation, self.batch * self.time, name), self.batch, self.time)
        frames = self.sites[module](unchanged, call) if module in self.sites else unchanged
        if taps.taps_on(module):
            taps.channel_axes()[module] = layout.channel_axis
            frames = taps.apply_taps(module, frames).every_frame()
        return activation if frames is unchanged else layout.restore(frames.rows, activation)


def mark_site(module: nn.Module, name: str, layouts: Iterable[Layout]) -> None:
    """Hook a module that a mechanism follows for good, so that it is an error to run it without that mechanism."""
    for patch in _add_pre_hook, *_patches_for(layouts):
        patch(module)
    setattr(module, _SITE_NAME, name)


def is_site(module: nn.Module) -> bool:
    """Return whether a module belongs to a network from `adapt`, in which a mechanism follows it."""
    return _SITE_NAME in vars(module)


def is_divnorm_hook(hook: object) -> bool:
    """Return whether a hook, or a replacement of `forward`, was put there by divnorm and not by the user."""
    return getattr(hook, "__module__", None) == __name__


def _current_handler() -> HookHandler:
    return _handler.get() or HookHandler()


def _pre_hook(module: nn.Module, arguments: Arguments) -> Arguments:
    """Tell the `HookHandler` of this thread or task that a module is about to run, as a forward pre-hook."""
    handler = _current_handler()
    handler.entered.add(module)
    return handler.before_call(module, arguments, skips_hooks=False)


def _hook(module: nn.Module, arguments: Arguments, output: Any) -> Any:
    """Let the `HookHandler` of this thread or task see or replace a module's output. This is divnorm's forward hook."""
    taps.note_call(module)
    return _current_handler().after_call(module, arguments, output)


class _ForwardWrapper:
    """A replacement for a module's `forward`, which does the hooks' work if the caller has skipped them."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.replaced = vars(module).get("forward")
        """The `forward` that the user had assigned on this very module, if any."""

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Return the real `forward`. Under this name, `inspect.signature` finds it too."""
        return self.replaced or type(self.module).forward.__get__(self.module)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        handler = _current_handler()
        if self.module in handler.entered:
            handler.entered.remove(self.module)
            return self.__wrapped__(*arguments, **options)
        arguments = handler.before_call(self.module, arguments, skips_hooks=True)
        return handler.after_call(self.module, arguments, self.__wrapped__(*arguments, **options))

    def remove(self) -> None:
        """Give the module back the `forward` that it had."""
        if self.replaced is None:
            del vars(self.module)["forward"]
        else:
            vars(self.module)["forward"] = self.replaced


def _patches_for(layouts: Iterable[Layout]) -> list[_Patch]:
    """Return the functions that add what it takes to change a module's output, given how the model calls it."""
    layouts = list(layouts)
    if any(layout.skips_hooks for layout in layouts):
        return [_add_hook, _add_pre_hook, _wrap_forward]
    if any(layout.in_place for layout in layouts):
        return [_add_hook, _add_pre_hook]
    return [_add_hook]


def _add_hook(module: nn.Module) -> _Undo:
    """Add divnorm's forward hook to a module, and return the function that removes it.

    Nothing is added if the module has the hook already, as an adapted module or a copy of a hooked one does.
    """
    if _hook in compat.hooks_of(module):
        return lambda: None
    # The hooks with which transformers collects `hidden_states` must see what the module really passes on.
    others = [hook for hook in compat.forward_hooks_of(module) if not is_divnorm_hook(hook)]
    goes_first = all(str(getattr(hook, "__module__", "")).startswith("transformers.") for hook in others)
    return module.register_forward_hook(_hook, prepend=goes_first).remove


def _add_pre_hook(module: nn.Module) -> _Undo:
    """Add divnorm's forward pre-hook to a module that lacks it, and return the function that undoes that."""
    if _pre_hook in compat.hooks_of(module):
        return lambda: None
    return module.register_forward_pre_hook(_pre_hook).remove


def _wrap_forward(module: nn.Module) -> _Undo:
    """Wrap the module's `forward`, so that a direct call of it is seen too, unless it is wrapped already."""
    if isinstance(vars(module).get("forward"), _ForwardWrapper):
        return lambda: None
    wrapper = _ForwardWrapper(module)
    vars(module)["forward"] = wrapper
    return wrapper.remove


_patch_lock = threading.RLock()
_patch_users: Counter[tuple[object, _Patch]] = Counter()
_undo_patch: dict[tuple[object, _Patch], _Undo] = {}


@contextmanager
def _patched(target: object, patch: _Patch) -> Iterator[None]:
    """Apply `patch`, which changes `target` and returns a function to undo that, until the `with` block ends.

    The change is made once, however many blocks overlap, and is undone when the last of them ends.
    """
    key = (target, patch)
    with _patch_lock:
        if key not in _undo_patch:
            _undo_patch[key] = patch(target)
        _patch_users[key] += 1
    try:
        yield
    finally:
        with _patch_lock:
            _patch_users[key] -= 1
            if not _patch_users[key]:
                del _patch_users[key]
                _undo_patch.pop(key)()


def _without_compiler() -> AbstractContextManager[None]:
    """Return a block in which compiled parts of a model run as plain Python. Compiled code would skip new hooks."""
    is_needed = compat.compiler_is_loaded() and not torch.compiler.is_compiling()
    return _patched(torch.compiler, _force_eager) if is_needed else nullcontext()


def _force_eager(compiler: Any) -> _Undo:
    """Turn torch's compiler off, and return the function that turns it on again."""
    stack = ExitStack()
    stack.enter_context(compiler.set_stance("force_eager"))
    return stack.close
